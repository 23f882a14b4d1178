"""Celery's settings for a broker's URL."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from kombu.utils.url import parse_url

from fedforget.errors import FedforgetError

# Without a read timeout, a broker that has gone silent holds its caller for good.
TIMEOUTS = {"socket_connect_timeout": 2, "socket_timeout": 2}


def celery_settings(url: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {**TIMEOUTS, "max_retries": 0}
    settings: dict[str, Any] = {
        "accept_content": ["json"],
        "task_ignore_result": True,
        "task_publish_retry": False,  # the reconciler sends it again
        "worker_prefetch_multiplier": 1,
        "worker_enable_remote_control": False,
        "broker_connection_max_retries": None,
        "broker_transport_options": options,
        "broker_url": url or "memory://localhost",
    }
    if url is None:
        return {**settings, "broker_transport": "fedforget_server.core.memory_broker:Transport"}
    address, _, query = url.partition("?")
    if url.startswith("rediss://"):
        return {**settings, "broker_url": address, "broker_use_ssl": _tls(query)}
    if url.startswith("sentinel://"):
        given = dict(parse_qsl(query))
        if "master_name" not in given:
            raise FedforgetError("A Sentinel's FEDFORGET_BROKER_URL must end in ?master_name=NAME.")
        tls = _tls(query) if any(name.startswith("ssl_") for name in given) else {}
        options["master_name"] = given["master_name"]
        options["sentinel_kwargs"] = {
            "password": given.get("sentinel_password"),
            "ssl": bool(tls),
            **TIMEOUTS,
            **tls,
        }
        return {**settings, "broker_url": _sentinels(address), "broker_use_ssl": tls}
    return settings


def _tls(query: str) -> dict[str, Any]:
    """Left to itself, Kombu accepts any certificate."""
    given = parse_url(f"rediss://host?{query}").get("ssl", {})
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **given}


def _sentinels(addresses: str) -> str:
    """Each gets the password and database, since Kombu reads them from the one it is trying."""
    parts = [urlsplit(address) for address in addresses.split(";")]
    login = next((part.netloc.rpartition("@")[0] + "@" for part in parts if part.password), "")
    database = next((part.path for part in parts if part.path.strip("/")), "")
    hosts = (part.netloc.rpartition("@")[2] for part in parts)
    return ";".join(f"sentinel://{login}{host}{database}" for host in hosts)
