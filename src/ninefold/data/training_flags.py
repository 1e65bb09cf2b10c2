"""The keys by which a conversation's row, or one of its messages, says "do not train on this"."""

import re
from typing import Any

from ninefold.data.reading.values import Row, nested

_TRAINS = (
    *("weight", "sample_weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss"),
    *("calculate_loss", "train", "training", "trainable", "train_on", "do_train", "should_train", "learn"),
    *("kto_tag", "desirable", "is_correct"),
)
_SKIPS = ("masked", "ignore", "skip", "exclude", "no_loss", "no_train", "do_not_train")
_VERDICTS = ("label", "chosen", "rejected", "correct")
"""Flags only where they hold a yes or a no. A `label` may as well be a topic, and `rejected` a reply."""
_ABOUT_TRAINING = re.compile(r"(^|_)(loss|mask(s|ed|ing)?|weights?|train(ed|ing|able)?)(_|$)")
_WORDS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "chosen", "desirable", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "rejected", "undesirable", "incorrect", "wrong"), False),
}


def is_trained(holder: Row) -> bool:
    """Whether every flag of a row or a message allows training. Raises ValueError for one that cannot be followed."""
    allowed = [_allows(str(key), value) for key, value in holder.items() if value is not None and value != ""]
    return all(allowed)


def yes_or_no(value: Any) -> bool | None:
    """What a flag's value says, or None if it is neither yes nor no. A CSV file has it as text."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def _allows(key: str, value: Any) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    flag = yes_or_no(value)
    if name in _VERDICTS:
        if flag is None and isinstance(value, int | float):
            raise ValueError(f"`{key}` is {value}; as a verdict on the reply it must be true or false, or else renamed")
        return flag is None or flag != (name == "rejected")
    if name in _TRAINS or name in _SKIPS:
        if flag is None:
            raise ValueError(f"`{key}` is {value!r:.40}, and must be 0 or 1: a reply is trained whole or not at all")
        return flag == (name in _TRAINS)
    # NeMo's `mask` names the role that is not trained.
    if name == "mask" and str(value).lower() in ("user", "human"):
        return True
    is_setting = flag is not None or name == "mask" or (bool(value) and not isinstance(nested(value), str))
    if is_setting and _ABOUT_TRAINING.search(name):
        raise ValueError(f"`{key}` may say what to train, and is not understood; use `weight`, of 0 or 1, or remove it")
    return True
