"""Logging, for the server, the worker and its child."""

import logging
import os


def configure() -> None:
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s %(message)s"
    )
    for package in ("fedforget_server", "fedforget_worker"):
        logging.getLogger(package).setLevel(os.environ.get("FEDFORGET_LOG_LEVEL", "INFO").upper())
