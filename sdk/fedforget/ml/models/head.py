"""A model's last layer, which methods train or edit by itself."""

import contextlib
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import ModelSpec, parameter_names


class Head:
    """`run` gives the model's outputs on a sample, and `as_outputs` makes a tensor into such."""

    def __init__(
        self,
        spec: ModelSpec,
        model: nn.Module,
        run: Callable[[], Tensor],
        as_outputs: Callable[[object], Tensor],
    ) -> None:
        self._spec, self._model, self._run, self._as_outputs = spec, model, run, as_outputs

    @cached_property
    def name(self) -> str:
        """As registered, or else the last module to run that has parameters of its own."""
        modules = dict(self._model.named_modules())
        if self._spec.head is not None:
            if self._spec.head not in modules:
                raise FedforgetError(f'The model has no module "{self._spec.head}" to be its head.')
            return self._spec.head
        ran: list[str] = []

        def note(name: str) -> Callable[..., None]:
            return lambda *_: ran.append(name)

        with contextlib.ExitStack() as hooks:
            for name, module in modules.items():
                if any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(note(name)))
            self._run()
        return ran[-1].partition(".parametrizations.")[0]

    @property
    def module(self) -> nn.Module:
        return self._model.get_submodule(self.name)

    @cached_property
    def parameter_names(self) -> list[str]:
        """A tensor that is tied to the backbone counts as backbone."""
        prefix, manifest = f"{self.name}." if self.name else "", self._spec.manifest
        shared = {spec.tied_to for spec in manifest if not spec.name.startswith(prefix)}
        return [n for n in parameter_names(manifest) if n.startswith(prefix) and n not in shared]

    @cached_property
    def gives_logits(self) -> bool:
        """Of classes. False where more follows it, such as pooling, so features are not enough."""
        if not self._spec.has_classes:
            return False
        seen: list[object] = []
        with self.module.register_forward_hook(lambda _, __, output: seen.append(output)):
            logits = self._run()
        try:
            [output] = map(self._as_outputs, seen)
        except (FedforgetError, ValueError):
            return False
        return output.shape == logits.shape and torch.allclose(
            output.log_softmax(1), logits.log_softmax(1), atol=1e-4
        )
