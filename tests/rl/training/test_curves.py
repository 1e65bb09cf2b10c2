import math

import pytest

from ninefold.rl.training.curves import sparkline


@pytest.mark.parametrize(
    ("values", "drawn"),
    [([], ""), ([3, 3], "▁▁"), ([7, math.nan, 0, 2], "█▁▃"), ([1, -1] * 8 + [7] * 16, "▁" * 8 + "█" * 8)],
)
def test_a_sparkline_spans_its_finite_values_and_averages_a_long_series(values, drawn):
    assert sparkline(values) == drawn
