"""Weights that owe nothing to any data, from a factory that may load some.

A factory is the operator's code. It may load trained weights, or keep a scaler's mean or a class's
prototypes in the model. Two builds show which tensors it draws at random. The others are drawn
again where their module knows how, and are otherwise reported.
"""

import math
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn

from fedforget.ml.models.records import seeded
from fedforget.ml.models.weights import Weights, tensors_of

RESETS = ("reset_parameters", "_reset_parameters", "reset_running_stats")
CHANCE_CORRELATION = 6  # standard errors
GLIMPSE = 4096  # values, which are enough to rule out nearly any large tensor
TRAINED_STRETCH = 1.12  # ImageNet's ResNet-18 has 1.4, MiniLM 1.6, and a random start 1 or less
SHORTEST_SIDE, SIDE_SAMPLED = 8, 256


def is_plainly_data_free(tensor: Tensor) -> bool:
    """A round constant, a range, or a mask whose pattern is a triangle, a diagonal or a block."""
    glimpse = tensor.detach().flatten()[:GLIMPSE].double()
    if len(glimpse.unique()) > 2 and not (glimpse.diff() == 1).all():
        return False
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
    """Two significant digits, as a person types; the lowest float, as masks use; or epsilon."""
    return (
        abs(value) > 1e30
        or value == torch.finfo().eps
        or math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6)
    )


def looks_trained(tensors: Iterable[Tensor]) -> bool:
    """Training gives a matrix a few strong directions, which shuffling its values destroys."""
    stretches = []
    for tensor in (each for each in tensors if each.ndim > 1):
        corner = tensor.flatten(1)[:SIDE_SAMPLED, :SIDE_SAMPLED].cpu()
        if min(corner.shape) >= SHORTEST_SIDE and corner.any():
            order = torch.randperm(corner.numel(), generator=seeded(0))
            pair = torch.stack([corner, corner.flatten()[order].view(corner.shape)])
            own, shuffled = torch.linalg.matrix_norm(pair, 2)
            stretches.append(float(own / shuffled))
    return sum(stretches) > TRAINED_STRETCH * len(stretches)


def _may_be_loaded(tensor: Tensor, twin: Tensor) -> bool:
    """The same in two builds, or as alike as loaded values with noise on top."""
    if not torch.equal(tensor, twin):
        if tensor.numel() <= CHANCE_CORRELATION**2:  # too few values for any correlation to show
            return False
        correlation = torch.stack([tensor.flatten(), twin.flatten()]).double().corrcoef()[0, 1]
        if not correlation > CHANCE_CORRELATION / math.sqrt(tensor.numel()):
            return False
    return not is_plainly_data_free(tensor)


def _loaded(module: nn.Module, twin: nn.Module, names: Collection[str]) -> list[str]:
    own, others = tensors_of(module), tensors_of(twin)
    return [name for name in names if _may_be_loaded(own[name], others[name])]


@torch.no_grad()
def build_afresh(
    build: Callable[[], nn.Module], seed: int, names: Collection[str]
) -> tuple[Weights, list[str]]:
    """These tensors of a new module, and those of them that are as its factory loaded them."""
    module, twin = _only(names, build()), _only(names, build())
    torch.default_generator.manual_seed(seed + 1)  # the factory may have set a seed of its own
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in _loaded(module, twin, names)):
        for part in (module.get_submodule(owner), twin.get_submodule(owner)):
            if reset := next((getattr(part, n) for n in RESETS if hasattr(part, n)), None):
                reset()
    tensors = tensors_of(module)
    return {name: tensors[name].detach() for name in names}, _loaded(module, twin, names)


def _only(names: Collection[str], module: nn.Module) -> nn.Module:
    """The other parameters keep their shapes and give up their memory: they may be a large base."""
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        if name not in names:
            owner, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(owner), own_name, nn.Parameter(parameter.to("meta")))
    return module


@torch.no_grad()
def fixed_tensors(
    module: nn.Module, run: Callable[[], object], names: Collection[str]
) -> list[str]:
    """Of these, the parameters without gradients and the buffers that `run` leaves alone."""
    tensors, was_training = tensors_of(module), module.training
    before = {name: tensors[name].clone() for name in names if not tensors[name].requires_grad}
    module.train()
    run()
    module.train(was_training)
    after = tensors_of(module)
    return [name for name, tensor in before.items() if torch.equal(tensor, after[name])]
