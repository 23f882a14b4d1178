"""Phrases that a report's page and the console share."""

from collections.abc import Mapping

PLURALS = {"person": "people"}


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else PLURALS.get(noun, f'{noun}s')}"


def sentence_case(words: str) -> str:
    """Unlike `str.capitalize`, it leaves "AUROC" as it is."""
    return words[:1].upper() + words[1:]


def protections(privacy: Mapping[str, bool]) -> str:
    return " and ".join(name.replace("_", " ") for name, is_used in privacy.items() if is_used)
