"""Matching the keys of a saved state dict to a model's own."""

import re
from collections import Counter
from collections.abc import Sequence

from fedforget.checkpoints import adapters
from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed

POSITIONAL = re.compile(r"(?:arr_)?(\d+)")


def plain_name(key: str) -> str:
    """`torch.compile` adds this wherever a module was compiled."""
    return key.replace("_orig_mod.", "")


def is_positional(keys: Sequence[str]) -> bool:
    return all(map(POSITIONAL.fullmatch, keys))


def rename(
    keys: Sequence[str], names: Sequence[str] | None, *, is_lightning: bool
) -> dict[str, str]:
    """The model's name for each key. Keys that lie outside the model are left out."""
    if is_positional(keys) and set(keys) != set(names or ()):
        return _by_position(keys, names)
    plain = {key: plain_name(key) for key in keys}
    if not names:
        return _under(_usual_prefix(plain, is_lightning), plain)
    meanings = adapters.saved_keys(names) | {name: [name] for name in names}
    found = _under(_prefix_like(list(plain.values()), list(meanings)), plain)
    for name in found.values():
        if len(meanings.get(name, ())) > 1:
            raise FedforgetError(
                f'The model has several adapters, and "{name}" could be any of '
                f"{listed(meanings[name])}. Pass the model's own state dict."
            )
    return {key: meanings.get(name, [name])[0] for key, name in found.items()}


def _under(prefix: str, plain: dict[str, str]) -> dict[str, str]:
    return {
        key: name.removeprefix(prefix) for key, name in plain.items() if name.startswith(prefix)
    }


def _by_position(keys: Sequence[str], names: Sequence[str] | None) -> dict[str, str]:
    if names is None:
        raise FedforgetError(
            "These arrays have numbers, not names. Pass --like with a checkpoint of the same model."
        )
    if len(keys) != len(names):
        raise FedforgetError(
            f"There are {len(keys)} arrays, but the model has {len(names)} tensors."
        )
    return dict(
        zip(sorted(keys, key=lambda key: int(key.removeprefix("arr_"))), names, strict=True)
    )


def _usual_prefix(plain: dict[str, str], is_lightning: bool) -> str:
    prefix = ""
    for wrapper in ("module.", *(["model.", "module."] if is_lightning else [])):
        if all(name.startswith(prefix + wrapper) for name in plain.values()):
            prefix += wrapper
    return prefix


def _prefix_like(keys: Sequence[str], names: Sequence[str]) -> str:
    """The prefix under which most of the model's names are found."""
    known, found = set(names), Counter[str]()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        found.update(key[:start] for start in starts if key[start:] in known)
    most = max(found.values(), default=0)
    best = [prefix for prefix, count in found.items() if count == most]
    if not best or "" in best:
        return ""
    if len(best) > 1:
        raise FedforgetError(
            f"The model is here more than once, under {listed(best)}. Keep only one."
        )
    return best[0]
