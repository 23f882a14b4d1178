"""What a site's owner lets it send. The agent holds to this whatever a worker asks.

By default that is weights after real training on many records, and scores over groups. What attacks
read from such answers is in docs/sites.md.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import between
from fedforget.protocol import orders
from fedforget.protocol.orders import ALLOWANCES, FEWEST_SCORED, Allowance, Census, Order
from fedforget.protocol.scope import Selection

SMALLEST_SITE = 64  # records. One with fewer sends only what an ordinary round does
FEWEST_RECORDS = 256  # distinct ones behind any weights, or all that the site has
FEWEST_STEPS = 8
LEAST_MUON_RATE, LEAST_ADAM_RATE = 0.01, 1e-3
LEAST_RATE_SHARE = 0.25  # of the registered learning rate
RATE_RANGE = 40  # from the least rate of local steps to the most
SCORED_SHARE = 0.9  # of a group, at most: no two groups' figures then differ by one known record
COUNTS_TO_NEAREST = 10
NEEDS: dict[type, Allowance] = {
    orders.Gradient: "gradients",
    orders.Ascend: "ascent",
    orders.MeasureInputs: "ascent",
}


class RefusedError(FedforgetError):
    """An order that the site's policy does not allow."""


def fewest_records(network: Network) -> int:
    """A layer's change spans its records' inputs, which shows them if they are under its rank."""
    names = set(network.parameter_names)
    shapes = (
        spec.shape for spec in network.exchanged if spec.name in names and len(spec.shape) > 1
    )
    return max([FEWEST_RECORDS, *(2 * min(shape[0], math.prod(shape[1:])) for shape in shapes)])


def least_rate(network: Network, optimizer: str) -> float:
    """Many steps at a tiny rate are one gradient."""
    if optimizer == "muon":
        return LEAST_MUON_RATE
    training = network.spec.training
    return LEAST_RATE_SHARE * (LEAST_ADAM_RATE if training.optimizer == "sgd" else training.lr)


class GuardedSite(LocalSite):
    """`filed` gives what erasure requests name at this site now."""

    def __init__(
        self,
        network: Network,
        records: Records,
        ids: Sequence[str],
        id_key: str,
        *,
        filed: Callable[[], Selection],
        allow: Collection[str] = (),
        subjects: Sequence[str] | None = None,
    ) -> None:
        if unknown := sorted(set(allow) - set(ALLOWANCES)):
            raise FedforgetError(f'A site can allow "gradients" and "ascent", not "{unknown[0]}".')
        super().__init__(network, records, ids, id_key, subjects=subjects)
        self.allow, self._filed = tuple(each for each in ALLOWANCES if each in allow), filed
        # Gradients expose far more than any figure does, so there is then no point in blurring one.
        self._is_open = "gradients" in allow
        self.forget_the_job()

    def forget_the_job(self) -> None:
        super().forget_the_job()
        self._filed_at_first: Selection | None = None
        self._filed_since = Selection()
        self._groups: list[Tensor] = []  # that this job has had answers on

    def carry_out(self, order: Order, inputs: Inputs) -> Reply:
        if (needed := NEEDS.get(type(order))) and needed not in self.allow:
            raise RefusedError(
                f'its policy does not allow "{order.op}". Its owner can start it with '
                f"`--allow {needed}`"
            )
        self._check_named_by_requests(order)
        self._check_not_subtractable(order)
        if isinstance(order, orders.LocalSteps):
            self._check_floors(order)
        return super().carry_out(order, inputs)

    def _check_named_by_requests(self, order: Order) -> None:
        """Or a worker could single out anyone's record, by leaving out all the others."""
        named = Selection(marks=order.names) if isinstance(order, orders.Bind) else Selection()
        for part in vars(order).values():
            named |= part if isinstance(part, Selection) else Selection()
        if self._filed_at_first is None or not self._filed_since.covers(named):
            self._filed_since |= self._filed()
        if self._filed_at_first is None:
            self._filed_at_first = self._filed_since
        if not self._filed_since.covers(named):
            raise RefusedError("it picks out records that no request names")

    def _check_not_subtractable(self, order: Order) -> None:
        if isinstance(order, orders.Bind | orders.Find):
            return
        is_forgotten = isinstance(order, orders.ScoreForgotten)
        group = (
            self.selected(order.forget)
            if isinstance(order, orders.ScoreForgotten)
            else ~self.selected(order.exclude)
        )
        if not group.any() or any(map(group.equal, self._groups)):
            return
        if is_forgotten and group.sum() < FEWEST_SCORED:
            return  # it gets no score
        assert self._filed_at_first is not None
        # A request that comes during the job has to take effect, however few records it names.
        is_settled = self._mask(self._filed_at_first) | ~self._mask(self._filed_since)
        if any(0 < ((group ^ other) & is_settled).sum() < FEWEST_SCORED for other in self._groups):
            raise RefusedError(
                f"its records differ by under {FEWEST_SCORED} from those of an earlier answer, "
                "so the two could be subtracted"
            )
        self._groups.append(group)

    def _check_floors(self, order: orders.LocalSteps) -> None:
        if len(self._retained(order.exclude)) < SMALLEST_SITE:
            raise RefusedError(f"with under {SMALLEST_SITE} records it sends only ordinary rounds")
        if order.steps < FEWEST_STEPS:
            raise RefusedError(f"it takes at least {FEWEST_STEPS} steps, not {order.steps}")
        if not order.rate >= (least := least_rate(self.network, order.optimizer)):
            raise RefusedError(f"it trains at a rate of at least {least:g}, not {order.rate:g}")
        if order.rate > RATE_RANGE * least:  # the first step would drown out the others
            raise RefusedError(f"it trains at a rate of at most {RATE_RANGE * least:g}")

    def _fewest_trained_on(self, order: orders.Descent) -> int:
        if self._is_open:
            return orders.FEWEST_IN_GRADIENT if isinstance(order, orders.Gradient) else 2
        # An ordinary round is on all of them.
        return (
            len(self.records) if isinstance(order, orders.Train) else fewest_records(self.network)
        )

    def _on_retained(self, order: Order, inputs: Inputs, retained: Records) -> Reply:
        """Below the floor on the rate, it trains at the floor and sends a share of the change."""
        least = LEAST_RATE_SHARE * self.network.spec.training.lr
        if self._is_open or not isinstance(order, orders.Train | orders.TrainHead):
            return super()._on_retained(order, inputs, retained)
        if order.lr is None or order.lr >= least:
            return super()._on_retained(order, inputs, retained)
        reply = super()._on_retained(replace(order, lr=least), inputs, retained)
        before = inputs["head" if isinstance(order, orders.TrainHead) else "model"]
        return replace(reply, weights=between(before, reply.weights, order.lr / least))

    @cached_property
    def _secret(self) -> bytes:
        """From the records, so that a job can be repeated, and the worker cannot work it out."""
        first = next(self.records.arrays())
        return hashlib.sha256(first.tobytes() + self.records.labels.numpy().tobytes()).digest()

    def _seed(self, group: Records, asked: int) -> int:
        if self._is_open:
            return asked
        text = self._secret + group.rows.numpy().tobytes() + str(asked).encode()
        return int.from_bytes(hashlib.sha256(text).digest()[:7])

    def _sample(self, group: Records, most: int) -> Records:
        allowed = max(int(SCORED_SHARE * len(group)), FEWEST_SCORED)
        return super()._sample(group, most if self._is_open else min(most, allowed))

    def _count(self, order: orders.Count) -> Census:
        """Exact counts by class would tell the class of a person who asks to be forgotten."""
        census = replace(super()._count(order), allows=self.allow)
        if self._is_open:
            return census
        random = seeded(self._seed(self._retained(order.exclude), 0))

        def roughly(counts: list[int]) -> list[int]:
            tens = torch.tensor(counts) / COUNTS_TO_NEAREST + torch.rand(
                len(counts), generator=random
            )
            rough = tens.long() * COUNTS_TO_NEAREST
            return [
                max(each, min(exact, 1)) for each, exact in zip(rough.tolist(), counts, strict=True)
            ]

        is_telling = census.forgotten < FEWEST_SCORED
        lost = [
            0 if is_telling and label not in order.forget.classes else count
            for label, count in enumerate(census.forgotten_by_class)
        ]
        return replace(
            census,
            retained_by_class=roughly(census.retained_by_class),
            forgotten_by_class=roughly(lost),
        )
