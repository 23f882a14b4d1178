"""Recognising Flower's own privacy wrappers, workflows and mods."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from flwr.clientapp import ClientApp

from fedforget.protocol.api.models import PrivacySign

# How the names of Flower's classes and functions begin, in both of its APIs.
NAMES: dict[PrivacySign, tuple[str, ...]] = {
    "secure-aggregation": ("SecAgg", "secagg"),
    "differential-privacy": (
        "DifferentialPrivacy",
        "DPFedAvg",
        "LocalDpMod",
        "fixedclipping_mod",
        "adaptiveclipping_mod",
    ),
}


def signs_in(parts: Iterable[Any]) -> list[PrivacySign]:
    kinds = [k for p in parts for k in ([p] if inspect.isfunction(p) else type(p).__mro__)]
    names = [kind.__name__ for kind in kinds if str(kind.__module__).startswith("flwr.")]
    return [sign for sign, starts in NAMES.items() if any(n.startswith(starts) for n in names)]


def layers_of(strategy: Any) -> Iterator[Any]:
    """Outermost first. Flower's DP strategies keep the one that they wrap as `strategy`."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def mods_of(app: ClientApp) -> Iterator[Any]:
    """The app's and each handler's own. Flower keeps the latter only in closures."""
    for handler in [app._call, *app._registered_funcs.values()]:
        while inspect.isfunction(handler) and handler.__code__.co_freevars == ("_ffn", "_mod"):
            held = inspect.getclosurevars(handler).nonlocals
            yield held["_mod"]
            handler = held["_ffn"]
