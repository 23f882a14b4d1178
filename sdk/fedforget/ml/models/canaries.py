"""Canaries: made-up records with random labels, which only their own site could have taught.

They follow from the model's key and the client's name, so nothing is stored, no method sees them,
and a worker can test for them when the site has gone. Decoys come from the same source, and
nobody trains on them.
"""

import hmac

import torch
from torch import Tensor, nn

from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.tasks.base import Batch
from fedforget.protocol.records import inputs_of
from fedforget.protocol.spec import InputSpec

PLANTED, COPIES, DECOYS = 48, 3, 400
PATCHES = 6  # along a side of an image: so coarse that crops and flips leave it recognisable
SPREAD = 1.5  # standard deviations, for inputs that are standardised


def planted(network: Network, key: str, client: str, without: frozenset[int]) -> Records | None:
    """None where inputs or labels cannot be made up. `without` are the forgotten classes."""
    return _made_up(network, key, f"canaries/{client}", PLANTED, without)


def decoys(network: Network, key: str, without: frozenset[int]) -> Records | None:
    return _made_up(network, key, "decoys", DECOYS, without)


def _made_up(
    network: Network, key: str, purpose: str, count: int, without: frozenset[int]
) -> Records | None:
    digest = hmac.digest(bytes.fromhex(key), purpose.encode(), "sha256")
    random = seeded(int.from_bytes(digest[:7]))
    wanted = inputs_of(network.spec).values()
    if not all(each.dtype == "float32" or _is_text(network, each) for each in wanted):
        return None  # integers may be indices, whose range only the model's code knows
    columns = {each.name: _column(network, each, count, random) for each in wanted}
    inputs: Batch = columns.get("", columns)
    if (labels := network.task.random_labels(inputs, random)) is None:
        return None
    records = Records.for_model(network.spec, inputs, labels)
    return records[~records.has_label(without)]


def _is_text(network: Network, spec: InputSpec) -> bool:
    is_named_so = spec.name in {"input_ids", "token_type_ids"} or "mask" in spec.name
    return is_named_so or (network.spec.task == "causal-lm" and not spec.name)


def _column(network: Network, spec: InputSpec, count: int, random: torch.Generator) -> Tensor:
    shape, dtype = (count, *spec.shape), getattr(torch, spec.dtype)
    if "mask" in spec.name:
        return torch.ones(shape, dtype=dtype)
    if spec.dtype != "float32":
        tables = (part for part in network.module.modules() if isinstance(part, nn.Embedding))
        is_main = spec.name in {"", "input_ids"}
        tokens = max((table.num_embeddings for table in tables), default=1) if is_main else 1
        return torch.randint(tokens, shape, generator=random).to(dtype)
    if len(spec.shape) != 3:
        return SPREAD * torch.randn(shape, generator=random)
    patches = torch.randn(count, spec.shape[0], PATCHES, PATCHES // 2, generator=random)
    mirrored = torch.cat([patches, patches.flip(3)], 3)
    return SPREAD * nn.functional.interpolate(mirrored, spec.shape[1:])
