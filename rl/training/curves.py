"""Learning curves as one line of text, for the terminal."""

import math
from collections.abc import Sequence

import numpy as np

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 16


def sparkline(values: Sequence[float]) -> str:
    """Draw values as bars, from their lowest to their highest. A long series is averaged over neighbouring values."""
    finite = list(filter(math.isfinite, values))
    if not finite:
        return ""
    means = np.array([part.mean() for part in np.array_split(finite, min(_WIDTH, len(finite)))])
    heights = (means - means.min()) / (np.ptp(means) or 1)
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
