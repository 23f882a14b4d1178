"""A node's client name, and how it reaches the service as that client's site."""

import json
import os
from pathlib import Path

from flwr.app import Context

from fedforget.errors import FedforgetError

TOKENS_FILE = "FEDFORGET_SITE_TOKENS"


def configured_name(context: Context) -> str:
    """Empty if there is none. Flower reads `fedforget-client=0` as a number."""
    return str(context.node_config.get("fedforget-client", ""))


def simulated_name(context: Context) -> str:
    """Flower's simulation gives a node no settings but its partition."""
    return str(context.node_config.get("partition-id", ""))


def url_and_token(context: Context) -> tuple[str, str]:
    """Either may be empty, which stands for FEDFORGET_URL or FEDFORGET_TOKEN."""
    url, token = (str(context.node_config.get(f"fedforget-{k}", "")) for k in ("url", "token"))
    if token or not (path := os.environ.get(TOKENS_FILE)):
        return url, token
    name = configured_name(context) or simulated_name(context)
    try:
        return url, str(json.loads(Path(path).read_bytes())[name])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FedforgetError(
            f'{TOKENS_FILE} is {path}, which must be a JSON object with a token under "{name}" '
            f"({type(error).__name__})."
        ) from error


def setting(context: Context, name: str) -> str | None:
    """What the node's owner gave as `fedforget-NAME`, which outranks what the app says."""
    value = context.node_config.get(f"fedforget-{name}")
    return None if value is None else str(value)
