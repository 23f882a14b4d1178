"""What commands share: their options, and answers for a person or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from fedforget.errors import FedforgetError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def named_values(settings: list[str] | None) -> dict[str, str]:
    """The server types them, so every value can go as text."""
    if malformed := [setting for setting in settings or () if "=" not in setting]:
        raise FedforgetError(f'Expected NAME=VALUE, not "{malformed[0]}".')
    return dict(setting.split("=", 1) for setting in settings or ())


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), indent=2))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else value


def _text(value: Any) -> str:
    """Users' text cannot send commands to the terminal."""
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, Mapping):
        return " ".join(f"{name}={_text(item)}" for name, item in value.items())
    return "".join(c if c.isprintable() else " " for c in ("-" if value is None else str(value)))


def show(item: Any, as_json: bool, *, hide: Sequence[str] = ()) -> None:
    if as_json:
        print_json(item)
        return
    fields = {k: v for k, v in _plain(item).items() if v not in (None, []) and k not in hide}
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        print(f"{name:<{width}}  {_text(value)}")


def show_all(items: Iterable[Any], as_json: bool, columns: str) -> None:
    rows = _plain(list(items))
    if as_json:
        print_json(rows)
        return
    names = columns.split()
    lines = [[name.upper() for name in names], *([_text(row[n]) for n in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())
