"""The keys by which a conversation's row, or one of its messages, says "do not train on this"."""

import re
from typing import Any

from ninefold.data.reading.cells import Row, parse_nested, yes_or_no

_TRAIN_FLAGS = (
    *("weight", "sample_weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss"),
    *("calculate_loss", "train", "training", "trainable", "train_on", "do_train", "should_train", "learn"),
    *("kto_tag", "desirable", "is_correct"),
)
_SKIP_FLAGS = ("masked", "ignore", "skip", "exclude", "no_loss", "no_train", "do_not_train")
_VERDICT_FLAGS = ("label", "chosen", "rejected", "correct")
"""Flags only where they hold a yes or a no. A `label` may as well be a topic, and `rejected` a reply."""
_ABOUT_TRAINING = re.compile(r"(^|_)(loss|mask(s|ed|ing)?|weights?|train(ed|ing|able)?)(_|$)")


def is_trained(record: Row) -> bool:
    """Whether every flag of a row or a message allows training. Raises ValueError for a flag that is not understood."""
    # A list, so that a bad flag is reported even after one that says no.
    allowed = [_allows_training(str(key), value) for key, value in record.items() if value is not None and value != ""]
    return all(allowed)


def _allows_training(key: str, value: Any) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    flag = yes_or_no(value)
    if name in _VERDICT_FLAGS:
        if flag is None and isinstance(value, int | float):
            raise ValueError(f"`{key}` is {value}; as a verdict on the reply it must be true or false, or else renamed")
        if flag is None:
            return True
        return not flag if name == "rejected" else flag
    if name in _TRAIN_FLAGS or name in _SKIP_FLAGS:
        if flag is None:
            raise ValueError(f"`{key}` is {value!r:.40}, and must be 0 or 1: a reply is trained whole or not at all")
        return flag if name in _TRAIN_FLAGS else not flag
    # NeMo's `mask` names the role that is not trained.
    if name == "mask" and str(value).lower() in ("user", "human"):
        return True
    is_setting = flag is not None or name == "mask" or (bool(value) and not isinstance(parse_nested(value), str))
    if is_setting and _ABOUT_TRAINING.search(name):
        raise ValueError(f"`{key}` may say what to train, and is not understood; use `weight`, of 0 or 1, or remove it")
    return True
