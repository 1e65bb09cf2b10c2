"""How a model reads pictures: an encoder's output takes the place of some of the language model's embeddings.

The rest of the code sees a language model with a flat config, which has more weights under `vision.`.
"""
