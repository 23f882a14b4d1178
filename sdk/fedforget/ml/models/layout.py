"""The order of an image's values in memory, which can halve the time of a convolutional network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def prefer_channels_last(module: nn.Module, run: Callable[[], Tensor], *, is_own: bool) -> None:
    """An operator's own code is tried first: the layout breaks `.view`, which is common there."""
    kernels = [part.weight for part in module.modules() if isinstance(part, nn.Conv2d)]
    _lay_out(kernels, torch.channels_last)
    if is_own and kernels and not _works(module, run):
        _lay_out(kernels, torch.contiguous_format)


def _lay_out(kernels: list[Tensor], layout: torch.memory_format) -> None:
    for kernel in kernels:
        kernel.data = torch.empty_like(kernel, memory_format=layout).copy_(kernel.data)


@torch.enable_grad()
def _works(module: nn.Module, run: Callable[[], Tensor]) -> bool:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    was_training = module.training
    try:
        for is_training in (False, True):
            module.train(is_training)
            outputs = run()
        outputs.sum().backward()
    except (RuntimeError, ValueError):
        return False
    finally:
        module.train(was_training).zero_grad()
        for buffer, before in buffers:
            buffer.detach().copy_(before)
    return True
