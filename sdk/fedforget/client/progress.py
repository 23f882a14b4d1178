"""Progress bars, shown only to a person at a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress


@contextlib.contextmanager
def progress_bar(label: str, total: float, wanted: bool = True) -> Iterator[Callable[..., None]]:
    """Gives `show(done, label=None)`."""
    in_front = threading.current_thread() is threading.main_thread()
    if not (wanted and in_front and sys.stderr.isatty()):
        yield lambda done, label=None: None
        return

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda done, label=None: bar.update(
            task, completed=done, description=label and escape(label)
        )
