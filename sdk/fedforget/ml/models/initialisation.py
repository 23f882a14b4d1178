"""Weights that owe nothing to any data, from a factory that may load some.

A factory is the operator's code. It may load trained weights, or keep a scaler's mean or a class's
prototypes in the model. Two builds show which tensors it draws at random. The others are drawn
again where their module knows how, and are otherwise reported.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

RESETS = ("reset_parameters", "_reset_parameters", "reset_running_stats")
CHANCE_CORRELATION = 6  # standard errors


def is_plainly_data_free(tensor: Tensor) -> bool:
    """A round constant, a range, or a mask whose pattern is a triangle, a diagonal or a block."""
    values = tensor.detach().cpu().double()
    flat, levels = values.flatten(), values.unique().tolist()
    if len(levels) > 2:
        return bool((flat.diff() == 1).all()) and float(flat[0]).is_integer()
    if not all(map(_is_round, levels)):
        return False
    if int((flat.diff() != 0).sum()) <= 2:
        return True
    if values.ndim < 2:
        return False
    ones = torch.ones(values.shape[-2:], dtype=torch.bool)
    patterns = ones.tril(), ones.triu(), ones.tril().triu()
    return any(((values == level) == mask).all() for level in levels for mask in patterns)


def _is_round(value: float) -> bool:
    """Two significant digits, as a person types; or the lowest float, as masks use."""
    return abs(value) > 1e30 or math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6)


def _may_be_loaded(tensor: Tensor, twin: Tensor) -> bool:
    """The same in two builds, or as alike as loaded values with noise on top."""
    if not torch.equal(tensor, twin):
        correlation = torch.stack([tensor.flatten(), twin.flatten()]).double().corrcoef()[0, 1]
        if not correlation > CHANCE_CORRELATION / math.sqrt(tensor.numel()):
            return False
    return not is_plainly_data_free(tensor)


def _loaded(module: nn.Module, twin: nn.Module) -> list[str]:
    others = twin.state_dict()
    return [name for name, t in module.state_dict().items() if _may_be_loaded(t, others[name])]


@torch.no_grad()
def build_afresh(build: Callable[[], nn.Module], seed: int) -> tuple[nn.Module, list[str]]:
    """A module, and the tensors in it that are still as its factory loaded them."""
    module, twin = build(), build()
    torch.default_generator.manual_seed(seed + 1)  # the factory may have set a seed of its own
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in _loaded(module, twin)):
        for part in (module.get_submodule(owner), twin.get_submodule(owner)):
            if reset := next((getattr(part, n) for n in RESETS if hasattr(part, n)), None):
                reset()
    return module, _loaded(module, twin)


@torch.no_grad()
def fixed_tensors(module: nn.Module, sample: Tensor) -> list[str]:
    """Frozen parameters, and buffers that a step of training leaves alone. It runs that step."""
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module.train()(sample)
    return [
        name
        for name, tensor in module.state_dict(keep_vars=True).items()
        if not tensor.requires_grad and torch.equal(tensor, before[name])
    ]
