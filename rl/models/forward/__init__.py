"""Forward passes, in three tiers.

- fused (`decoder`, `hybrid`): our own code over a token tree, for the families that name it.
- general (`hf_tree_model`): transformers' code over a token tree, for any model that passes `parity_check`.
- plain (`hf_model`): transformers' code, one sample at a time. Tests hold the other two to it.
"""
