"""Routes: for each token, the MoE experts that the engine chose in every layer, kept for routing replay."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PlainValidator


def as_routes(rows: ArrayLike = ()) -> NDArray[np.int16]:
    """Return rows of experts, such as the lists that files hold, as routes. With no argument, there are none."""
    routes = np.asarray(rows, dtype=np.int16)
    if not routes.size:
        return routes.reshape(0, 0)
    if routes.ndim != 2:
        raise ValueError("routes must have a list of experts for each token")
    return routes


Routes = Annotated[NDArray[np.int16], PlainValidator(as_routes)]
"""[tokens, layers * experts per token]. An array is never changed in place, so it can be shared."""


def join_routes(earlier: Routes, later: Routes) -> Routes:
    """Return the routes of two stretches of tokens, one after the other."""
    if not len(earlier):
        return later
    return np.concatenate([earlier, later]) if len(later) else earlier


def equal_with_routes(one: Any, other: object) -> bool:
    """Compare two dataclasses that have `routes`. Their usual `__eq__` cannot, since arrays compare by element."""
    if type(other) is not type(one):
        return False
    fields = vars(one).copy()
    other_fields = vars(other).copy()
    return np.array_equal(fields.pop("routes"), other_fields.pop("routes")) and fields == other_fields
