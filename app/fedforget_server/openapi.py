"""Prints the OpenAPI document: `python -m fedforget_server.openapi`."""

import json
import tempfile
from pathlib import Path

from fedforget_server.app import create_app
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings


def document() -> str:
    with tempfile.TemporaryDirectory() as home:
        app = create_app(Backend(Settings(home=Path(home))))
        return json.dumps(app.openapi(), indent=1, ensure_ascii=False)


if __name__ == "__main__":
    print(document())
