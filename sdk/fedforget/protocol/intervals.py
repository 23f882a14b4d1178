"""A schedule's interval, as people write it."""

import re

from fedforget.errors import FedforgetError

UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
SHORT_FORMS = {"hr": "hour", "min": "minute", "sec": "second", **{unit[0]: unit for unit in UNITS}}
LONGEST_INTERVAL = 31 * UNITS["day"]  # a request is due within a month


def seconds_in(interval: str) -> int:
    """Of "7d", "12h", "30m" or "2 weeks"."""
    found = re.fullmatch(r"(\d{1,9})\s*([a-z]+)", interval.strip().lower())
    word = found[2] if found else ""
    word = word.removesuffix("s") if len(word) > 2 else word  # "ms" is no plural
    if not found or (unit := SHORT_FORMS.get(word, word)) not in UNITS:
        raise FedforgetError(f'"{interval}" is not an interval. Write it as 7d, 12h or 30m.')
    if not 0 < (seconds := int(found[1]) * UNITS[unit]) <= LONGEST_INTERVAL:
        raise FedforgetError(f'An interval is between 1 second and 31 days, not "{interval}".')
    return seconds


def in_words(seconds: int) -> str:
    unit = next(unit for unit, size in UNITS.items() if unit != "week" and not seconds % size)
    count = seconds // UNITS[unit]
    return f"{count} {unit}{'s' * (count > 1)}"
