"""State dicts: describing, saving and doing arithmetic on them."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fedforget.protocol.spec import Manifest, TensorSpec

Weights = dict[str, Tensor]


def tensors_of(module: nn.Module) -> Weights:
    """Its own tensors, not copies. What `get_extra_state` adds need not be a tensor."""
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def manifest_of(module: nn.Module) -> Manifest:
    first_name: dict[int, str] = {}
    specs = []
    for name, tensor in tensors_of(module).items():
        owner = first_name.setdefault(id(tensor), name)
        is_float = tensor.is_floating_point()
        is_trained = isinstance(tensor, nn.Parameter)
        specs.append(
            TensorSpec(
                name=name,
                shape=tuple(tensor.shape),
                dtype=str(tensor.dtype).removeprefix("torch."),  # type: ignore[arg-type]
                kind="counter" if not is_float else "parameter" if is_trained else "buffer",
                tied_to=None if owner == name else owner,
            )
        )
    return tuple(specs)


def as_registered(weights: Mapping[str, Tensor], manifest: Manifest) -> Weights:
    """The weights in the manifest's order and types, with tied names equal."""
    return {
        spec.name: weights[spec.tied_to or spec.name].to(getattr(torch, spec.dtype))
        for spec in manifest
    }


def for_computing(weights: Mapping[str, Tensor], device: torch.device) -> Weights:
    return {
        name: tensor.to(device, torch.float32 if tensor.is_floating_point() else None)
        for name, tensor in weights.items()
    }


def for_saving(weights: Mapping[str, Tensor]) -> Weights:
    """Separate, contiguous CPU tensors: safetensors refuses tied and channels-last ones."""
    seen: set[int] = set()
    plain = {}
    for name, tensor in weights.items():
        on_cpu = tensor.detach().cpu().contiguous()
        storage = on_cpu.untyped_storage().data_ptr()
        plain[name] = on_cpu.clone() if storage in seen else on_cpu
        seen.add(storage)
    return plain


def flatten(weights: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    return torch.cat([weights[name].reshape(-1) for name in names])


def with_vector(weights: Mapping[str, Tensor], names: Sequence[str], vector: Tensor) -> Weights:
    """A copy of `weights` whose named tensors come from `vector`: the inverse of `flatten`."""
    pieces = vector.split([weights[name].numel() for name in names])
    replaced = {n: piece.view(weights[n].shape) for n, piece in zip(names, pieces, strict=True)}
    return {**weights, **replaced}


def between(start: Mapping[str, Tensor], end: Mapping[str, Tensor], share: float) -> Weights:
    """That `share` of the way from `start` to `end`. Counters are those of `end`."""
    names = [name for name, tensor in end.items() if tensor.is_floating_point()]
    ends = [start[name] for name in names], [end[name] for name in names]
    mixed = torch._foreach_lerp(*ends, share) if names else []
    return {**end, **dict(zip(names, mixed, strict=True))}


def copies_of(weights: Mapping[str, Tensor]) -> Weights:
    """Contiguous, and apart from any graph of gradients."""
    layout = torch.contiguous_format
    return {name: tensor.detach().clone(memory_format=layout) for name, tensor in weights.items()}


def weighted_average(updates: Iterable[tuple[Mapping[str, Tensor], float]]) -> Weights:
    """FedAvg, holding one update at a time. Counters keep the last update's value."""
    mean: Weights = {}
    total = 0.0
    for update, examples in updates:
        if examples == 0:
            continue
        total += examples
        shared = [name for name, tensor in mean.items() if tensor.is_floating_point()]
        if shared:
            ends = [update[name] for name in shared]
            torch._foreach_lerp_([mean[name] for name in shared], ends, examples / total)
        mean |= copies_of({name: update[name] for name in update.keys() - shared})
        mean = {name: mean[name] for name in update}
    return mean


def is_finite(weights: Mapping[str, Tensor]) -> bool:
    """It reads one number back, since each read waits for the GPU."""
    floats = [t for t in weights.values() if t.is_floating_point() and t.numel()]
    if floats and floats[0].is_cuda:
        return bool(torch.stack(torch._foreach_norm(floats, math.inf)).isfinite().all())
    return all(math.isfinite(end) for tensor in floats for end in tensor.aminmax())  # NaN spreads


def crc32_of(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def is_as_registered(tensor: Tensor, spec: TensorSpec) -> bool:
    """For a tensor that is stored once."""
    return (
        tensor.shape == spec.shape and crc32_of(tensor.to(getattr(torch, spec.dtype))) == spec.crc32
    )
