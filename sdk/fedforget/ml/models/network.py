"""A registered model's code, ready to run any of its checkpoints."""

import contextlib
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedforget.errors import FedforgetError
from fedforget.ml import architectures
from fedforget.ml.models import initialisation
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import ModelSpec, mismatch, parameter_names

MOST_AT_ONCE = 4096
TRAINING_PASSES = 3  # a backward pass costs about two forward ones


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_spoiled(device: torch.device) -> bool:
    """After a fault on the device, every CUDA call in the process fails. Only a restart helps."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def has_fast_bfloat16(device: torch.device) -> bool:
    """In hardware: where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def allowed_architectures() -> list[str]:
    """The factories that the owner of this machine lets it import."""
    return os.environ.get("FEDFORGET_ARCHITECTURES", "").replace(",", " ").split()


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed for one use, the same on every machine."""
    return zlib.crc32(repr((seed, *purpose)).encode())


@contextlib.contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what takes no generator (dropout, initialisers), and restore the caller's state."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        # `torch.manual_seed` also seeds absent devices, and takes a stack trace for each.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def fingerprint_input(input_shape: Sequence[int], input_dtype: str) -> Tensor:
    """Two random inputs. NumPy promises that `RandomState` never changes its stream."""
    values = torch.from_numpy(np.random.RandomState(0).standard_normal((2, *input_shape)))
    return values.float() if input_dtype == "float32" else (values > 0).long()


def logits_of(output: object) -> Tensor:
    """Inception, GoogLeNet and Hugging Face models wrap their logits."""
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise FedforgetError(
            "The model must return one tensor of shape [records, classes], "
            "with a column for each of two or more classes."
        )
    return logits


class Network:
    """One torch module, loaded with whichever weights a call names. Not thread-safe.

    `flops` counts all the work done through it.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device | None = None,
        allowed: Collection[str] = (),
        *,
        accelerate: bool = True,
    ) -> None:
        self.spec = spec
        self.device = device or best_device()
        self.flops = 0
        self.most_at_once = MOST_AT_ONCE  # records in one pass; lowered when memory runs out
        self.parameter_names = parameter_names(spec.manifest)
        # Only images: they lose little at 8 bits, where a table's raw columns would.
        self.is_accelerated = accelerate and len(spec.input_shape) == 3
        self.trains_in_bfloat16 = (
            self.is_accelerated
            and has_fast_bfloat16(self.device)
            and os.environ.get("FEDFORGET_BFLOAT16") != "0"
        )
        self._allowed = allowed
        self.module = self._build().float().to(self.device)
        self._recurrent = [part for part in self.module.modules() if isinstance(part, nn.RNNBase)]
        for part in self.module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False  # the same gradient, in the form that every method takes
        shapes = {name: tensor.shape for name, tensor in self.module.state_dict().items()}
        if fault := mismatch(spec.manifest, shapes):
            raise FedforgetError(
                f'Architecture "{spec.architecture}" does not build the registered model: {fault}.'
            )
        if self.is_accelerated and ":" not in spec.architecture:
            # Faster, but it breaks the `.view` calls that are common in operators' own code.
            self.module.to(memory_format=torch.channels_last)

    def _build(self) -> nn.Module:
        spec = self.spec
        return architectures.build(
            spec.architecture, spec.input_shape, spec.num_classes, self._allowed
        )

    def near(self, inputs: Tensor) -> Tensor:
        """On the GPU, if that leaves most of its memory free: no batch then needs a copy."""
        if self.device.type != "cuda":
            return inputs
        free, total = torch.cuda.mem_get_info(self.device)
        return inputs.to(self.device) if free - inputs.nbytes > 0.7 * total else inputs

    def _build_afresh(self, seed: int) -> tuple[nn.Module, list[str]]:
        with global_seed(seed, self.device):
            if ":" not in self.spec.architecture:
                return self._build().float(), []
            return initialisation.build_afresh(lambda: self._build().float(), seed)

    def fresh_weights(self, seed: int) -> Weights:
        """A random initialisation, even from a factory that loads trained weights."""
        return dict(self._build_afresh(seed)[0].to(self.device).state_dict())

    @cached_property
    def fixed_names(self) -> list[str]:
        """The tensors that no training changes, such as a scaler's or a frozen layer's."""
        if ":" not in self.spec.architecture:
            return []  # what a library's model fixes, its code computes
        with global_seed(0, self.device):
            sample = fingerprint_input(self.spec.input_shape, self.spec.input_dtype)
            return initialisation.fixed_tensors(self._build().float(), sample)

    @cached_property
    def unreplaced_names(self) -> list[str]:
        """The trained tensors that `fresh_weights` has to leave as the factory loaded them."""
        if ":" not in self.spec.architecture:
            return []
        return [name for name in self._build_afresh(0)[1] if name not in self.fixed_names]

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
        state = self.module.state_dict()  # it carries version notes that some modules insist on
        state.update({spec.name: weights[spec.tied_to or spec.name] for spec in self.spec.manifest})
        self.module.load_state_dict(state)
        return self.module.eval()

    def snapshot(self) -> Weights:
        return {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in self.module.state_dict().items()
        }

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits of the loaded weights. With gradients on, a backward pass is counted too."""
        passes = TRAINING_PASSES if torch.is_grad_enabled() else 1
        self.flops += passes * len(inputs) * self.forward_flops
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

    def _run(self, inputs: Tensor) -> Tensor:
        dtype = getattr(torch, self.spec.input_dtype)
        return logits_of(self.module(inputs.to(self.device, dtype)))

    @torch.no_grad()
    def logits(self, weights: Mapping[str, Tensor], records: Records) -> Tensor:
        """On the CPU, beside the labels."""
        self.load(weights)
        batches = [self.forward(batch.inputs) for batch in records.in_order(self.most_at_once)]
        return torch.cat(batches).cpu() if batches else torch.empty(0, self.spec.num_classes)

    @torch.no_grad()
    def features(self, weights: Mapping[str, Tensor], records: Records) -> tuple[Tensor, Tensor]:
        """What the head is given for each record, and the logits that follow."""
        seen: list[Tensor] = []
        _ = self.forward_flops  # its first use runs the model, which the hook must not see
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.logits(weights, records)
        return torch.cat(seen), logits

    def fingerprint(self, weights: Mapping[str, Tensor]) -> Tensor:
        self.load(weights)
        return self._run_sample().cpu()

    def check_fingerprint(
        self, weights: Mapping[str, Tensor], expected: Sequence[Sequence[float]]
    ) -> None:
        """Catch code that has the right tensors but computes something else with them."""
        wanted = torch.tensor(expected)
        error = float((self.fingerprint(weights) - wanted).abs().max())
        # Wide enough for TF32 on a GPU, and far below what a changed layer does.
        if not error <= 0.01 * float(wanted.abs().max()) + 1e-5:
            raise FedforgetError(
                f'Architecture "{self.spec.architecture}" gives other outputs here than where the '
                f"model was registered (by up to {error:.3g}). Install the same model code."
            )

    @torch.no_grad()
    def _run_sample(self) -> Tensor:
        was_training = self.module.training
        self.module.eval()
        logits = self._run(fingerprint_input(self.spec.input_shape, self.spec.input_dtype))
        self.module.train(was_training)
        return logits

    @cached_property
    def forward_flops(self) -> int:
        """For one record."""
        with FlopCounterMode(display=False) as counter:
            records = len(self._run_sample())
        return int(counter.get_total_flops()) // records

    @cached_property
    def head_name(self) -> str:
        """As registered, or else the last module to run that has parameters of its own."""
        modules = dict(self.module.named_modules())
        if self.spec.head is not None:
            if self.spec.head not in modules:
                raise FedforgetError(f'The model has no module "{self.spec.head}" to be its head.')
            return self.spec.head
        ran: list[str] = []

        def note(name: str) -> Callable[..., None]:
            return lambda *_: ran.append(name)

        with contextlib.ExitStack() as hooks:
            for name, module in modules.items():
                if any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(note(name)))
            self._run_sample()
        return ran[-1]

    @property
    def head(self) -> nn.Module:
        return self.module.get_submodule(self.head_name)

    @cached_property
    def head_parameter_names(self) -> list[str]:
        """A tensor that is tied to the backbone counts as backbone."""
        prefix = f"{self.head_name}." if self.head_name else ""
        shared = {s.tied_to for s in self.spec.manifest if not s.name.startswith(prefix)}
        return [n for n in self.parameter_names if n.startswith(prefix) and n not in shared]

    @cached_property
    def head_gives_logits(self) -> bool:
        """False where more follows the head, such as pooling, so that features are not enough."""
        seen: list[object] = []
        with self.head.register_forward_hook(lambda _, __, output: seen.append(output)):
            logits = self._run_sample()
        output = seen[0]
        return (
            len(seen) == 1
            and isinstance(output, Tensor)
            and output.shape == logits.shape
            and torch.allclose(output.log_softmax(1), logits.log_softmax(1), atol=1e-4)
        )
