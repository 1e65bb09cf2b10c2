"""Reading one `key=value` word in Hydra's override grammar."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException


def key_of(word: str) -> str:
    """The key that a word sets or adds."""
    return word.lstrip("+").partition("=")[0]


def parse(word: str) -> Override:
    """Parse a word, or raise HydraException."""
    return OverridesParser.create().parse_override(word)


def quoted(word: str) -> str:
    """Quote a word's value if Hydra would misread it.

    Its grammar refuses a path with brackets or non-Latin letters, and sweeps over one with a comma.
    """
    match = re.fullmatch(r"([+\w.]+=)([^'\"\[{].*)", word)
    if not match or "${" in word:
        return word
    key_and_equals, value = match.groups()
    is_path_with_comma = "," in value and os.path.exists(value)
    if is_path_with_comma or not _is_readable(word):
        return key_and_equals + QuotedString(value, Quote.single).with_quotes()
    return word


def _is_readable(word: str) -> bool:
    try:
        parse(word)
    except HydraException:
        return False
    return True
