from ninefold.core import progress


def test_long_work_logs_twice_a_minute_and_short_work_never(progress_log, monkeypatch):
    clock = iter([0, 10, 31, 50, 62])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    work = progress.Progress("%d of %d are done")
    for done in range(4):
        work.update(done, 9)
    assert progress_log.messages == ["1 of 9 are done, after 31 s.", "3 of 9 are done, after 62 s."]
