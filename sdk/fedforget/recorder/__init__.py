"""Recording rounds while training goes on, and retraining when a request asks for that."""

from fedforget.recorder.recorder import POLL, Recorder

__all__ = ["POLL", "Recorder"]
