"""Chores that each replica does in a thread."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)

INTERVAL = 1.0


@contextlib.contextmanager
def repeating(name: str, chore: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(INTERVAL):
            try:
                chore()
            except Exception as error:  # it has to outlive any outage
                logger.warning("The %s failed, and will try again: %s", name, error)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(2)
