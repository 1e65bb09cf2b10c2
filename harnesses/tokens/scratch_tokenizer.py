"""A tokenizer for a model trained from scratch.

Byte-level BPE that may merge across spaces, but never into a digit or a name. Fixed phrases become single tokens, so a
tiny model reads the same prompts as a large one in a fraction of the tokens, and can copy a name in one step.
"""

import functools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ninefold.harnesses.messages import MARKERS
from ninefold.harnesses.tokens.picture_tokens import PictureFormat
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tools.naming import SPELLINGS

_END = "<|end|>"
_SPECIAL = [_END, "<|system|>", "<|user|>", "<|assistant|>", *(marker.text for marker in MARKERS)]
TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_PARTS = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}"
)


class ScratchPictures(PictureFormat, Hashable, Protocol):
    """The picture format of a model from scratch."""

    @property
    def tokens(self) -> Sequence[str]:
        """The special tokens that it writes."""


def train_tokenizer(
    segments: Iterable[Segment],
    words: Iterable[str],
    max_size: int,
    texts: Iterable[str] = (),
    pictures: ScratchPictures | None = None,
) -> Any:
    """Train a tokenizer of at most `max_size` tokens on some episodes and further `texts`.

    `segments` are in the tokens of `byte_renderer(pictures)`. `words` are the names that vary between tasks.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("\n\n", "merged_with_previous"),
            pre_tokenizers.Split(Regex(_never_merged(words)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_size, min_frequency=2, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*_text_between_special_tokens(segments, pictures), *texts], trainer)
    tokenizer.add_special_tokens(_special_tokens(pictures))
    template = TEMPLATE
    if pictures:
        template = template.replace("{{ message['content'] }}", _PARTS.replace("PLACEHOLDER", pictures.placeholder))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=template)


@functools.cache
def byte_renderer(pictures: ScratchPictures | None = None) -> Renderer:
    """Return a renderer with a token for each byte. It writes episodes out before a run has a tokenizer."""
    return Renderer(train_tokenizer([], [], 0, pictures=pictures), pictures=pictures)


def _special_tokens(pictures: ScratchPictures | None) -> list[str]:
    return [*_SPECIAL, *(pictures.tokens if pictures else ())]


def _never_merged(words: Iterable[str]) -> str:
    """Return a pattern for what BPE must not merge with its neighbours: digits, tool and argument names, `words`."""
    any_name = "|".join(SPELLINGS)
    # Such a name is an ordinary word too, except before the punctuation of a declaration or a call.
    patterns = [r"\d", rf'\b(?:{any_name})(?=[(:">])']
    any_word = "|".join(map(re.escape, sorted(words)))
    if any_word:
        patterns.append(rf"\b(?:{any_word})\b")
    return "|".join(patterns)


def _text_between_special_tokens(segments: Iterable[Segment], pictures: ScratchPictures | None) -> Iterator[str]:
    any_special = re.compile("|".join(map(re.escape, _special_tokens(pictures))))
    for segment in segments:
        yield from any_special.split(byte_renderer(pictures).text([token for token in segment.tokens if token >= 0]))
