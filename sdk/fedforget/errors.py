"""The errors that fedforget raises on purpose."""


class FedforgetError(Exception):
    """Its message names the cause, and is fit to show to a user."""


class ServiceError(FedforgetError):
    """The service refused a call. `code` is the last part of the problem's `type`."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


class UnreachableError(FedforgetError):
    """The service did not answer."""


class JobError(FedforgetError):
    """A request's job failed or was cancelled."""


class VerificationError(FedforgetError):
    """Evidence, or a download, is not what it claims to be."""
