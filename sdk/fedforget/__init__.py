"""The client library of fedforget, a federated unlearning service.

Importing it is cheap: torch and the HTTP client load when they are first needed.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedforget.errors import (
    FedforgetError,
    JobError,
    ServiceError,
    UnreachableError,
    VerificationError,
)

if TYPE_CHECKING:
    from fedforget.client.service import Service
    from fedforget.ml.tasks.base import Task
    from fedforget.protocol.findings import Measure

__version__ = "0.1.0"
__all__ = [
    "FedforgetError",
    "JobError",
    "Measure",
    "ServiceError",
    "Task",
    "UnreachableError",
    "VerificationError",
    "connect",
]
_LOADED_ON_USE = {"Task": "fedforget.ml.tasks.base", "Measure": "fedforget.protocol.findings"}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'fedforget' has no attribute {name!r}")
    return getattr(importlib.import_module(_LOADED_ON_USE[name]), name)


def connect(url: str | None = None, token: str | None = None) -> Service:
    """A handle on the service. The defaults are FEDFORGET_URL and FEDFORGET_TOKEN."""
    from fedforget.client.service import Service
    from fedforget.client.transport import Transport

    return Service(Transport(url, token))
