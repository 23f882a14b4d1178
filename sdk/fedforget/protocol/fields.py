"""Validation rules for plain dataclasses, in the form that pydantic reads."""

from dataclasses import field
from typing import Any, ClassVar


class Strict:
    """A misspelt field or a NaN is refused, never ignored."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


def setting(default: Any, description: str, **bounds: float) -> Any:
    return field(default=default, metadata={"description": description, **bounds})
