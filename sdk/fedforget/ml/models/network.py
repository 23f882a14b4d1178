"""A registered model's code, ready to run any of its checkpoints."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedforget.errors import FedforgetError
from fedforget.ml import architectures
from fedforget.ml.models import initialisation, layout, samples
from fedforget.ml.models.devices import best_device, global_seed, has_fast_bfloat16
from fedforget.ml.models.head import Head
from fedforget.ml.models.records import Records, each_input
from fedforget.ml.models.weights import (
    Weights,
    copies_of,
    for_computing,
    is_as_registered,
    tensors_of,
)
from fedforget.ml.tasks import task_for
from fedforget.ml.tasks.base import Batch, Scored, first_input
from fedforget.protocol.records import inputs_of
from fedforget.protocol.spec import ModelSpec, mismatch, parameter_names

MOST_AT_ONCE = 4096
MOST_OUTPUTS_AT_ONCE = 2**24  # values, when scoring: a language model has a vocabulary a token
TRAINING_PASSES = 3  # a backward pass costs about two forward ones

Augment = Callable[[Batch, Tensor], tuple[Batch, Tensor]]


def allowed_architectures() -> list[str]:
    """The factories, tasks and augmentations that the owner of this machine lets it import."""
    return os.environ.get("FEDFORGET_ARCHITECTURES", "").replace(",", " ").split()


class Network:
    """One torch module, loaded with whichever weights a call names. Not thread-safe.

    Weights hold the exchanged tensors alone. `stored_once` fetches the frozen and personal ones,
    if the factory does not load the very same. `flops` counts all the work done through it.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device | None = None,
        allowed: Collection[str] = (),
        stored_once: Callable[[], Weights] = dict,
        *,
        accelerate: bool = True,
    ) -> None:
        self.spec, self.exchanged, self.task = spec, spec.exchanged, task_for(spec, allowed)
        self.device = device or best_device()
        self.flops = 0
        self.most_at_once = MOST_AT_ONCE  # records in one pass; lowered when memory runs out
        self.parameter_names = parameter_names(spec.manifest)
        # Images and tokens lose little at 8 bits, where a table's raw columns would.
        self.is_accelerated = accelerate and len(spec.input_shape) == 3
        self.trains_in_bfloat16 = (
            (self.is_accelerated or (accelerate and spec.task == "causal-lm"))
            and spec.task != "regression"
            and has_fast_bfloat16(self.device)
            and os.environ.get("FEDFORGET_BFLOAT16") != "0"
        )
        self._allowed, self._inputs = allowed, list(inputs_of(spec).values())
        augment = spec.training.augment
        self.augment: Augment | None = (
            architectures.resolve("Augmentation", augment, allowed) if augment else None
        )
        self.module = self._build()
        shapes = {name: tensor.shape for name, tensor in tensors_of(self.module).items()}
        if fault := mismatch(spec.manifest, shapes):
            raise FedforgetError(
                f'Architecture "{spec.architecture}" does not build the registered model: {fault}.'
            )
        self._set_aside(stored_once)
        self.module.to(self.device)
        self._recurrent = [part for part in self.module.modules() if isinstance(part, nn.RNNBase)]
        for part in self.module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False  # the same gradient, in the form that every method takes
        if self.is_accelerated:
            with global_seed(0, self.device):
                layout.prefer_channels_last(
                    self.module, self._run_sample_as_it_is, is_own=":" in spec.architecture
                )
        self.head = Head(spec, self.module, self._run_sample, self.task.outputs)

    def _build(self) -> nn.Module:
        spec = self.spec
        outputs = spec.outputs or spec.num_classes
        module = architectures.build(spec.architecture, spec.input_shape, outputs, self._allowed)
        module.float()
        if samples.has_lazy_tensors(module) or any(map(samples.is_unsettled, module.buffers())):
            with torch.no_grad():
                samples.call(module.eval(), samples.sample_inputs(self._inputs))
        return module

    def _set_aside(self, stored_once: Callable[[], Weights]) -> None:
        """The module takes the frozen tensors themselves, so that they are in memory once."""
        tensors, owners = (
            tensors_of(self.module),
            [s for s in self.spec.stored_once if not s.tied_to],
        )
        is_loaded = all(is_as_registered(tensors[spec.name], spec) for spec in owners)
        given = {} if is_loaded else for_computing(stored_once(), torch.device("cpu"))
        self._personal: Weights = {}
        for spec in self.spec.stored_once:
            tensor = tensors[spec.name].requires_grad_(False)
            value = given.get(spec.tied_to or spec.name, tensor.data)
            if spec.role == "personal":
                self._personal[spec.name] = value.clone()
            else:
                tensor.data = value

    def near(self, inputs: Tensor) -> Tensor:
        """On the GPU, if that leaves most of its memory free: no batch then needs a copy."""
        if self.device.type != "cuda":
            return inputs
        free, total = torch.cuda.mem_get_info(self.device)
        return inputs.to(self.device) if free - inputs.nbytes > 0.7 * total else inputs

    def _build_afresh(self, seed: int) -> tuple[Weights, list[str]]:
        names = dict.fromkeys(spec.name for spec in self.exchanged)
        with global_seed(seed, self.device):
            if ":" in self.spec.architecture:
                return initialisation.build_afresh(self._build, seed, names)
            tensors = tensors_of(self._build())
            return {name: tensors[name].detach() for name in names}, []

    def fresh_weights(self, seed: int) -> Weights:
        """A random initialisation, even from a factory that loads trained weights."""
        return for_computing(self._build_afresh(seed)[0], self.device)

    @cached_property
    def fixed_names(self) -> list[str]:
        """The exchanged tensors that no training changes, such as a scaler's."""
        if ":" not in self.spec.architecture:
            return []  # what a library's model fixes, its code computes
        # Far larger than any data, or an observer of the inputs' range would seem not to learn.
        sample = each_input(
            samples.sample_inputs(self._inputs), lambda t: 1e4 * t if t.is_floating_point() else t
        )
        with global_seed(0, self.device):
            return initialisation.fixed_tensors(
                self.module,
                lambda: self._run(sample),
                [spec.name for spec in self.exchanged],
            )

    @cached_property
    def stored_once_with_content(self) -> list[str]:
        """The frozen and personal tensors whose registered values could have come from data."""
        tensors = tensors_of(self.module) | self._personal
        names = (spec.name for spec in self.spec.stored_once)
        return [name for name in names if not initialisation.is_plainly_data_free(tensors[name])]

    @cached_property
    def unreplaced_names(self) -> list[str]:
        """The trained tensors that `fresh_weights` has to leave as the factory loaded them."""
        if ":" not in self.spec.architecture:
            return []
        return [name for name in self._build_afresh(0)[1] if name not in self.fixed_names]

    @cached_property
    def trains_only_its_head(self) -> bool:
        """A record's features are then the same at every step, and can be computed once."""
        has_a_base = self.spec.has_frozen_parameters and not self.spec.has_personal_tensors
        head = self.head
        return has_a_base and head.parameter_names == self.parameter_names and head.gives_logits

    @contextlib.contextmanager
    def training_only(self, trained: Iterable[Tensor]) -> Iterator[None]:
        """Compute no gradient for any other parameter."""
        wanted = set(map(id, trained))
        before = [(parameter, parameter.requires_grad) for parameter in self.module.parameters()]
        for parameter, _ in before:
            parameter.requires_grad_(id(parameter) in wanted)
        try:
            yield
        finally:
            for parameter, required in before:
                parameter.requires_grad_(required)

    def load(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """Personal tensors go back to their registered values, unless `weights` has them."""
        state = self.module.state_dict()  # it carries version notes that some modules insist on
        for spec in self.spec.stored_once:
            del state[spec.name]
        state.update({spec.name: weights[spec.tied_to or spec.name] for spec in self.exchanged})
        state.update({name: weights.get(name, own) for name, own in self._personal.items()})
        self.module.load_state_dict(state, strict=False)
        return self.module.eval()

    def snapshot(self, *, with_personal: bool = False) -> Weights:
        tensors, names = tensors_of(self.module), [spec.name for spec in self.exchanged]
        names += self._personal if with_personal else ()
        return copies_of({name: tensors[name] for name in names})

    def batch_of(self, records: Records, *, augmented: bool = False) -> tuple[Batch, Tensor]:
        """On the device, as the model and its task take it."""
        inputs, labels = records.read()
        inputs, labels = self._placed(inputs), labels.to(self.device, non_blocking=True)
        if augmented and self.augment:
            inputs, labels = self.augment(inputs, labels)
        return self.task.prepare(inputs, labels)

    def forward(self, inputs: Batch) -> Tensor:
        """Outputs of the loaded weights. With gradients on, a backward pass is counted too."""
        passes = TRAINING_PASSES if torch.is_grad_enabled() else 1
        records = first_input(inputs).numel() / math.prod(self.spec.input_shape)
        self.flops += round(passes * records * self.forward_flops)
        with self.training_precision(), self._without_cudnn_if_it_cannot_go_back():
            return self._run(inputs).float()

    def _without_cudnn_if_it_cannot_go_back(self) -> contextlib.AbstractContextManager[object]:
        """cuDNN's RNNs have no backward pass in eval mode, in which ascent and recovery run."""
        if torch.is_grad_enabled() and any(not layer.training for layer in self._recurrent):
            return torch.backends.cudnn.flags(enabled=False)
        return contextlib.nullcontext()

    def training_precision(self) -> torch.autocast:
        """Weights stay in float32, and so does all scoring."""
        is_reduced = self.trains_in_bfloat16 and torch.is_grad_enabled()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_reduced)

    def _placed(self, inputs: Batch) -> Batch:
        if isinstance(inputs, Tensor):
            return inputs.to(self.device, getattr(torch, self.spec.input_dtype))
        return {
            i.name: inputs[i.name].to(self.device, getattr(torch, i.dtype)) for i in self._inputs
        }

    def _run(self, inputs: Batch) -> Tensor:
        return self.task.outputs(samples.call(self.module, self._placed(inputs)))

    def _outputs(
        self, weights: Mapping[str, Tensor], records: Records
    ) -> Iterator[tuple[Tensor, Tensor]]:
        most = min(self.most_at_once, max(MOST_OUTPUTS_AT_ONCE // self._sample_cost[1], 1))
        self.load(weights)
        for batch in records.in_order(most):
            inputs, labels = self.batch_of(batch)
            yield self.forward(inputs), labels

    @torch.no_grad()
    def score(self, weights: Mapping[str, Tensor], records: Records) -> Scored:
        """On the CPU, for one record or more."""
        task, parts = self.task, []
        for outputs, labels in self._outputs(weights, records):
            parts.append([task.margins(outputs, labels), *task.observe(outputs, labels)])
        margins, *observed = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        if margins.shape != (len(records),):
            raise FedforgetError(f'Task "{self.spec.task}" must give one loss for each record.')
        return Scored(tuple(observed), margins)

    @torch.no_grad()
    def logits(self, weights: Mapping[str, Tensor], records: Records) -> Tensor:
        """On the CPU, beside the labels. For a task with classes."""
        batches = [outputs for outputs, _ in self._outputs(weights, records)]
        return torch.cat(batches).cpu() if batches else torch.empty(0, self.spec.num_classes)

    @torch.no_grad()
    def features(self, weights: Mapping[str, Tensor], records: Records) -> tuple[Tensor, Tensor]:
        """What the head is given for each record, and the logits that follow."""
        seen: list[Tensor] = []
        _ = self.forward_flops  # its first use runs the model, which the hook must not see
        with self.head.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.logits(weights, records)
        return torch.cat(seen), logits

    def fingerprint(self, weights: Mapping[str, Tensor]) -> Tensor:
        self.load(weights)
        return samples.fingerprint_of(self._run_sample(), has_classes=self.spec.has_classes).cpu()

    def check_fingerprint(
        self, weights: Mapping[str, Tensor], expected: Sequence[Sequence[float]]
    ) -> None:
        """Catch code that has the right tensors but computes something else with them."""
        wanted, found = torch.tensor(expected), self.fingerprint(weights)
        error = float((found - wanted).abs().max()) if found.shape == wanted.shape else math.inf
        # Wide enough for TF32 on a GPU, and far below what a changed layer does.
        if not error <= 0.01 * float(wanted.abs().max()) + 1e-5:
            raise FedforgetError(
                f'Architecture "{self.spec.architecture}" gives other outputs here than where the '
                f"model was registered (by up to {error:.3g}). Install the same model code."
            )

    def _run_sample_as_it_is(self) -> Tensor:
        return self._run(samples.sample_inputs(self._inputs))

    @torch.no_grad()
    def _run_sample(self) -> Tensor:
        was_training = self.module.training
        self.module.eval()
        outputs = self._run_sample_as_it_is()
        self.module.train(was_training)
        return outputs

    @cached_property
    def _sample_cost(self) -> tuple[int, int]:
        """The FLOPs of one record's forward pass, and the values that it gives."""
        with FlopCounterMode(display=False) as counter:
            outputs = self._run_sample()
        return int(counter.get_total_flops()) // len(outputs), outputs[0].numel()

    @property
    def forward_flops(self) -> int:
        """For one record of the registered size."""
        return self._sample_cost[0]
