"""A student at a chosen effort, with transformers alone.

python examples/use_the_export.py runs/tiny-0/export max "$QUESTION"
"""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, effort, question = sys.argv[1:]
tokenizer: Any = AutoTokenizer.from_pretrained(folder)
model: Any = AutoModelForCausalLM.from_pretrained(folder)

messages = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(
    messages, reasoning_effort=effort, add_generation_prompt=True, return_tensors="pt"
)
tokens = model.generate(**inputs)[0]
print(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))
