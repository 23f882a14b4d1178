"""Describing a user's module for its registration."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from fedforget.checkpoints.keys import plain_name
from fedforget.errors import FedforgetError
from fedforget.ml.models import samples
from fedforget.ml.models.records import each_input
from fedforget.ml.models.weights import Weights, crc32_of, for_saving, manifest_of, tensors_of
from fedforget.ml.tasks import task_type
from fedforget.ml.tasks.base import Batch
from fedforget.protocol.spec import TASKS_WITH_CLASSES, InputSpec, Manifest, listed


def inputs_from(
    example: Any, input_shape: Sequence[int] | None, input_dtype: str
) -> list[InputSpec]:
    """Only the example's shapes and types are used. Its values may be someone's data."""
    if (example is None) == (input_shape is None):
        raise FedforgetError(
            "Give either input_shape, or example: one batch of the model's inputs."
        )
    if input_shape is not None:
        return [InputSpec("", tuple(input_shape), input_dtype)]  # type: ignore[arg-type]
    columns = dict(example) if isinstance(example, Mapping) else {"": example}
    inputs = []
    for name, column in columns.items():
        if name in {"label", "labels"}:
            continue
        if not hasattr(column, "dtype"):
            raise FedforgetError(
                f"example must be a tensor, or a dict of them, not {column!r:.60}."
            )
        batch = torch.as_tensor(column)
        is_a_mask = name and batch.dtype == torch.bool
        dtype = "float32" if batch.is_floating_point() else "bool" if is_a_mask else "int64"
        inputs.append(InputSpec(name, tuple(batch.shape[1:]), dtype))  # type: ignore[arg-type]
    # The main input comes first: a batch's size is measured by it.
    return sorted(
        inputs, key=lambda each: (each.name != "input_ids", "mask" in each.name, not each.shape)
    )


def describe(
    net: nn.Module, inputs: list[InputSpec], task: str, head: str | None, personal: Sequence[str]
) -> tuple[dict[str, Any], int, bytes]:
    """A module's part of a registration, how many names of classes it takes, and its weights.

    The module is left as it is, except that lazy layers get their tensors.
    """
    while isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        net, "_orig_mod"
    ):
        net = next(net.children())
    if head is not None and head not in dict(net.named_modules()):
        raise FedforgetError(f'The model has no module "{head}" to be its head.')
    if not (inputs and inputs[0].shape):
        raise FedforgetError("The example must be a batch: its first dimension counts records.")
    kind = task_type(task, allowed=[task])
    try:
        returned, weights = _run(net, samples.sample_inputs(inputs))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        taken = ", ".join(f"{i.name} {i.dtype} records of shape {i.shape}".strip() for i in inputs)
        raise FedforgetError(f"The model does not take {taken}: {error}") from error
    manifest, outputs = _with_roles(net, weights, personal), kind.outputs(returned)
    has_classes, groups = task in TASKS_WITH_CLASSES, kind.group_count(outputs)
    described = {
        "input_shape": list(inputs[0].shape),
        "input_dtype": "float32" if inputs[0].dtype == "float32" else "int64",
        "named_inputs": [asdict(each) for each in inputs if each.name],
        "task": task,
        "outputs": None if kind.width(outputs) == groups else kind.width(outputs),
        "head": head,
        "manifest": [
            asdict(replace(s, name=plain_name(s.name), tied_to=s.tied_to and plain_name(s.tied_to)))
            for s in manifest
        ],
        "fingerprint": samples.fingerprint_of(outputs, has_classes=has_classes).tolist(),
    }
    owners = {plain_name(spec.name): weights[spec.name] for spec in manifest if not spec.tied_to}
    return described, groups, save(for_saving(owners))


@torch.no_grad()
def _run(net: nn.Module, sample: Batch) -> tuple[object, Weights]:
    """In float32 on the CPU, without a copy of the module, which may be large or refuse one.

    It also gives the module's tensors, with a range in each observer that had none.
    """
    modes = {part: part.training for part in net.modules()}
    try:
        net.eval()
        if samples.has_lazy_tensors(net):
            device = next(net.parameters()).device
            samples.call(net, each_input(sample, lambda tensor: tensor.to(device)))
        own = {name: tensor.detach() for name, tensor in tensors_of(net).items()}
        stand_ins = {name: _plain(tensor) for name, tensor in net.named_parameters()}
        stand_ins |= {name: _plain(tensor).clone() for name, tensor in net.named_buffers()}
        arguments = ((sample,), {}) if isinstance(sample, Tensor) else ((), sample)
        returned = torch.func.functional_call(net, stand_ins, *arguments)
    finally:
        for part, was_training in modes.items():
            part.training = was_training
    if any(map(samples.is_unsettled, net.buffers())):
        settled = own.keys() & dict(net.named_buffers()).keys()
        own |= {name: stand_ins[name].to(own[name].dtype) for name in settled}
    return returned, own


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _with_roles(net: nn.Module, weights: Weights, personal: Sequence[str]) -> Manifest:
    manifest, tensors = manifest_of(net), tensors_of(net)
    names = {spec.name: plain_name(spec.name) for spec in manifest}
    if idle := [p for p in personal if not any(_matches(name, p) for name in names.values())]:
        raise FedforgetError(
            f"personal {listed(idle)} matches none of the model's tensors, "
            f"such as {listed(list(names.values()))}."
        )
    stay = {
        s.tied_to or s.name for s in manifest if any(_matches(names[s.name], p) for p in personal)
    }
    # A module in which nothing has a gradient was only set up for inference.
    can_freeze = any(parameter.requires_grad for parameter in net.parameters())
    specs = []
    for spec in manifest:
        values = weights[spec.name]
        is_a_mask = spec.kind == "buffer" and bool(values.isinf().any())
        if values.isnan().any() or (spec.kind == "parameter" and values.isinf().any()):
            raise FedforgetError(f"{spec.name} holds NaN or infinity. Nothing was registered.")
        spec = replace(spec, shape=tuple(values.shape))
        if (spec.tied_to or spec.name) in stay:
            spec = replace(spec, role="personal", crc32=crc32_of(values))
        elif is_a_mask or (
            spec.kind == "parameter" and can_freeze and not tensors[spec.name].requires_grad
        ):
            spec = replace(spec, role="frozen", crc32=crc32_of(values))
        specs.append(spec)
    return tuple(specs)


def _matches(name: str, pattern: str) -> bool:
    """`*.bn*` is also meant for a layer `bn1` at the top of the model."""
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}", pattern)
