"""Where the S3 store's keys come from, when they are not in its URL."""

import os
import threading
from collections.abc import Callable

from minio.credentials.credentials import Credentials
from minio.credentials.providers import AWSConfigProvider, EnvAWSProvider, IamAwsProvider, Provider
from minio.error import MinioException
from urllib3 import PoolManager
from urllib3.exceptions import HTTPError

from fedforget_server.core.settings import CredentialSource

TIMEOUT = 5


class CredentialsError(MinioException):
    """Like any outage of the store, it may pass."""


class StandardCredentials(Provider):
    """Only the source that was named is asked. Nothing falls back to a metadata address."""

    def __init__(self, source: CredentialSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self._provider = _PROVIDERS[source]()

    def retrieve(self) -> Credentials:
        try:
            with self._lock:  # when the keys expire, one thread renews them for all
                return self._provider.retrieve()
        except (ValueError, KeyError, OSError, HTTPError) as error:
            # The library's message can hold a URL with the web identity token in it.
            raise CredentialsError(
                f"FEDFORGET_STORE_CREDENTIALS={self._source} gave no keys ({type(error).__name__})."
            ) from None


def _role() -> Provider:
    """The library picks the kind of role from AWS's variables, but ignores those for endpoints."""
    if os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        endpoint = os.environ.get("AWS_ENDPOINT_URL_STS")
    elif any(os.environ.get(f"AWS_CONTAINER_CREDENTIALS_{k}_URI") for k in ("RELATIVE", "FULL")):
        endpoint = None
    else:
        endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "").rstrip("/")
    # Its own client has no timeout, and logs the URL of each retry.
    http = PoolManager(timeout=TIMEOUT, retries=False)
    return IamAwsProvider(custom_endpoint=endpoint, http_client=http)


_PROVIDERS: dict[CredentialSource, Callable[[], Provider]] = {
    "environment": EnvAWSProvider,
    "file": AWSConfigProvider,
    "role": _role,
}
