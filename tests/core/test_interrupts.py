import signal

import pytest

from ninefold.core import interrupts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_last_check_still_stops_what_comes_next(number):
    with pytest.raises(interrupts.Interrupted) as stop, interrupts.deferred():
        signal.raise_signal(number)
    assert stop.value.status == 128 + number
    with interrupts.deferred():
        interrupts.check()
