"""Logs as JSON lines, for the server, the worker and its child."""

import json
import logging
import os
from datetime import UTC, datetime

from fedforget_server.core.request_log import request_id


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "error": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("fedforget_server", "fedforget_worker"):
        logging.getLogger(package).setLevel(os.environ.get("FEDFORGET_LOG_LEVEL", "INFO").upper())
