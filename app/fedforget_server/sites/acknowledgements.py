"""The standing list of what a site must keep out of training."""

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.scope import Selection


def digest(selection: Selection) -> str:
    return json_sha256([selection.everything, sorted(selection.records), sorted(selection.classes)])


def is_acknowledged(selection: Selection, acknowledged_digest: str | None) -> bool:
    return not selection or acknowledged_digest == digest(selection)
