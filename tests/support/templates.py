"""Chat templates in the styles of real families, and tokenizers to go with them."""

import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

_TOOLS = "{% if tools %}<|turn|>tools\n{% for t in tools %}{{ t | tojson }}{% endfor %}<|end|>{% endif %}"
_JSON_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call> "
    "{{ {'name': c.function.name, 'input': c.function.arguments} | tojson }} </tool_call>{% endfor %}"
)
_XML_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
    "{% endfor %}"
)


def _turns(assistant, prompt=""):
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}"
        "{{ m.content }}{% endif %}<|end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}" + prompt + "{% endif %}"
    )


TEMPLATES = {
    "no tools or thinking": _turns("{{ m.content }}"),
    "thinking only in the last turn": _TOOLS
    + _turns(
        "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + _JSON_CALLS,
        "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}",
    ),
    "thinking opened, and never kept": _turns("{{ m.content.split('</think>')[-1] }}", "<think>{{ '\\n' }}"),
    "ended by the next role": (
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role == 'assistant' %}{{ '\\n' }}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        + _XML_CALLS
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}{# <|user|> <|tool|> #}"
    ),
    "channels, and one call at a time": (
        "<|start|>date<|text|>{{ strftime_now('%d %b %Y') }}{{ tools | tojson if tools }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|text|>{{ m.content }}<|end|>"
        "{% else %}{% if m.thinking %}<|lane|>notes<|text|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %} for={{ m.tool_calls[0].function.name }}<|text|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% else %}<|lane|>reply<|text|>{{ m.content }}{{ '<|done|>' if loop.last else '<|end|>' }}{% endif %}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "no system turn": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[ASK] {{ m.content | trim }} [/ASK]"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>"
        "{% else %}{{ raise_exception('users and assistants only') }}{% endif %}{% endfor %}"
    ),
}
PYTHON_CALLS = _TOOLS + _turns(
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}("
    "{{ c.function.arguments.values() | join(', ') }})</tool_call>{% endfor %}"
)
"""Its calls leave out the arguments' names, so they cannot be read back."""
_TAG = re.compile(
    r"<[|\uff5c][^<>\s'\"+{]+>|<\w+\|>|\[/?[A-Z_]{3,}\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|start_of_turn|end_of_\w+|sop|assistant|user)>"
)
_TEXT = "Tell the assistant what the user said, then think about which tool to call.\n\nWho is on leave? Done."


def trl_templates():
    """Return the real models' templates that TRL ships, by name, or none if it is not installed."""
    package = importlib.util.find_spec("trl")
    paths = sorted(Path(package.origin).parent.glob("chat_templates/*.jinja")) if package else []
    return {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}


def tokenizer_for(template, sentencepiece=None):
    """Return a small BPE tokenizer in which the template's tags are special tokens.

    It is byte-level, unless `sentencepiece` says when a space is prepended: `first` or `always`.
    """
    backend = Tokenizer(models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=sentencepiece, split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme=sentencepiece)
        alphabet = [*map(chr, range(33, 127)), *"\n\té"]
    else:
        # As in Llama 3 and Qwen, whose generation prompts end in two newlines.
        newlines = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([newlines, pre_tokenizers.ByteLevel(add_prefix_space=False)])
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*_TEXT.split(" "), *["\n\n"] * 9], trainer)
    backend.add_special_tokens([AddedToken(tag) for tag in sorted({"<s>", "</s>", *_TAG.findall(template)})])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
