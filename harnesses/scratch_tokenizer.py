"""A tokenizer for a model trained from scratch.

Byte-level BPE that may merge across spaces, but never into a digit or a name. Fixed phrases become single tokens, so a
tiny model reads the same prompts as a large one in a fraction of the tokens, and can copy a name in one step.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ninefold.harnesses.messages import MARKERS, Transcript
from ninefold.harnesses.naming import SPELLINGS

_END = "<|end|>"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def train_tokenizer(transcripts: Iterable[Transcript], words: Iterable[str], max_size: int) -> Any:
    """`words` are the names that vary between tasks."""
    names = "|".join(map(re.escape, sorted(words)))
    whole = rf'\d|\b(?:{"|".join(SPELLINGS)})(?=[(:">])' + (rf"|\b(?:{names})\b" if names else "")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("\n\n", "merged_with_previous"),
            pre_tokenizers.Split(Regex(whole), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_size, min_frequency=2, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(_texts(transcripts), trainer)
    tokenizer.add_special_tokens([_END, *_ROLES, *(marker.text for marker in MARKERS)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE)


def _texts(transcripts: Iterable[Transcript]) -> Iterator[str]:
    for transcript in transcripts:
        yield from (transcript.opening.system, transcript.opening.user)
        yield from (piece for turn in transcript.turns for piece in turn if isinstance(piece, str))
