"""The client library of fedforget, a federated unlearning service.

Importing it is cheap: torch and the HTTP client load when they are first needed.
"""

from typing import TYPE_CHECKING

from fedforget.errors import (
    FedforgetError,
    JobError,
    ServiceError,
    UnreachableError,
    VerificationError,
)

if TYPE_CHECKING:
    from fedforget.client.service import Service

__version__ = "0.1.0"
__all__ = [
    "FedforgetError",
    "JobError",
    "ServiceError",
    "UnreachableError",
    "VerificationError",
    "connect",
]


def connect(url: str | None = None, token: str | None = None) -> "Service":
    """A handle on the service. The defaults are FEDFORGET_URL and FEDFORGET_TOKEN."""
    from fedforget.client.service import Service
    from fedforget.client.transport import Transport

    return Service(Transport(url, token))
