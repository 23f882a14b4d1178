"""Finds the faults of a large JSON body. It runs in a child process, and so imports little.

A thread would not do: the parser and pydantic hold the interpreter's lock for the whole of a call.
"""

import json
import re
import sys
from typing import Any

from pydantic import TypeAdapter, ValidationError

FAULTS_SHOWN = 5
MOST_VALUES = 1_000_000  # the largest model that can be registered has about 600,000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


def most_values_in(body: bytes) -> int:
    """An upper bound, found without parsing. Parsed, a value of 3 bytes can take 60."""
    return sum(map(body.count, (b",", b"[", b"{")))


def first_faults(body: bytes, model: type[Any]) -> list[dict[str, Any]]:
    """In pydantic's form. Empty if the body is valid."""
    sys.set_int_max_str_digits(640)  # the least allowed; reading an integer takes quadratic time
    if most_values_in(body) > MOST_VALUES and _count_outside_strings(body) > MOST_VALUES:
        return [{"loc": (), "msg": f"the body has more than {MOST_VALUES:,} values"}]
    try:
        TypeAdapter(model).validate_python(json.loads(body), from_attributes=True)  # as in FastAPI
    except json.JSONDecodeError as error:
        return [{"loc": (error.pos,), "msg": "JSON decode error"}]
    except ValidationError as error:
        return _first_of(error)
    return []


def _count_outside_strings(body: bytes) -> int:
    rest, strings = _STRING.subn(b"", body, count=2 * MOST_VALUES + 1)  # a key with each value
    return max(most_values_in(rest), (strings + 1) // 2)


def _first_of(error: ValidationError) -> list[dict[str, Any]]:
    """`error.errors()` would build a dictionary for each of half a million faults."""
    text = error.json(include_url=False, include_input=False, include_context=False)
    faults, end = [], 0
    for _ in range(min(error.error_count(), FAULTS_SHOWN)):
        fault, end = json.JSONDecoder().raw_decode(text, end + 1)  # past the "[" or ","
        faults.append(fault)
    return faults
