"""Running a job on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background(job: Callable[[], object]) -> Future[None]:
    """Start a job, and return its future. Unlike an executor's thread, it does not keep the process from exiting."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future
