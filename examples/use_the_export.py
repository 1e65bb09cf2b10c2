"""A student at a chosen effort, with transformers alone.

python examples/use_the_export.py runs/tiny-0/export low "Work modulo 10. Let a = 3, b = a + 4, c = b * 2. What is c?"
"""

import json
import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, effort, question = sys.argv[1:]
system_prompts = json.loads(Path(folder, "efforts.json").read_text())["system_prompts"]
messages = [{"role": "user", "content": question}]
if system_prompts[effort]:
    messages.insert(0, {"role": "system", "content": system_prompts[effort]})

tokenizer: Any = AutoTokenizer.from_pretrained(folder)
model: Any = AutoModelForCausalLM.from_pretrained(folder)
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=128)[0]
print(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :]))
