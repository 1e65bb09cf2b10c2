"""A small model in a folder, with a tokenizer and a chat template that Ninefold did not make."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from support.models import model_config

TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}<s>system\nI am Tiny.</s>{% endif %}"
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>{% endfor %}<s>assistant{{ '\\n' }}"
)
THINKING_TEMPLATE = TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]")


def pretrained(folder, thinks=False, context=16384, **sizes):
    """Returns the override that names it. It has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *(["<think>", "</think>"] if thinks else [])])
    template = THINKING_TEMPLATE if thinks else TEMPLATE
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    config = model_config("llama", len(tokenizer), max_position_embeddings=context, **sizes)
    config.eos_token_id = tokenizer.eos_token_id
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"model={folder}"
