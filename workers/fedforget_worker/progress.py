"""What a running job tells those who watch it."""

import time

from fedforget_server.erasures.assignments import Assignment

EVERY = 0.5

# Where each stage lies on the way from 0 to 1, by the start of its name.
SPANS = {
    "loading": (0.0, 0.02),
    "training the generator": (0.02, 0.2),
    "training an outsider": (0.2, 0.25),
    "ascending": (0.25, 0.3),
    "dampening": (0.02, 0.3),
    "recovering": (0.3, 0.5),
    "retraining": (0.02, 0.5),
    "auditing: training a reference": (0.5, 0.75),
    "auditing: training on": (0.75, 0.9),
    "auditing: scoring": (0.9, 0.93),
    "auditing: training with the data": (0.93, 0.98),
    "publishing": (0.98, 1.0),
}


class ProgressReporter:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._stage, self._written_at = assignment, "", 0.0

    def __call__(self, stage: str, done: float) -> None:
        if stage == self._stage and time.monotonic() - self._written_at < EVERY:
            return
        start, end = next(span for name, span in SPANS.items() if stage.startswith(name))
        self._assignment.report_progress(stage, start + done * (end - start))
        self._stage, self._written_at = stage, time.monotonic()
