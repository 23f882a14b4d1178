"""A job's hosted sites. Idle workers take a share of each exchange that is long enough."""

import math
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from fedforget import __version__
from fedforget.evidence.digests import json_sha256
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.protocol import orders
from fedforget.protocol.budgets import LOCAL_STEPS_COST
from fedforget.protocol.orders import Order
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.assignments import LeasedJob, helping
from fedforget_worker import shares
from fedforget_worker.files import Files
from fedforget_worker.remote_sites import Dispatcher

# A job in which a round is less than this, some 0.3 s on one core, never asks for help.
FEWEST_FLOPS = 2e10
LONG_EXCHANGE = 0.3  # seconds
LOOK_EVERY = 0.25  # seconds, for helpers that have come or gone
LEAST_PATIENCE = 5.0  # seconds for a late helper; or as long as this worker's own share took
TIMED_RECORDS = 128
LOCAL_EXCHANGE = 0.25  # of a round: about what an exchange of `auto`'s local steps trains on


def kind_of(network: Network) -> str:
    """A report names one device and one set of versions, so a job's workers have to be alike."""
    device = network.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = [__version__, platform.python_version(), str(torch.__version__)]
    return json_sha256([name, *versions, network.trains_in_bfloat16, repr(network.spec.training)])


class HostedSite(LocalSite):
    hand_over: Callable[[Order, Inputs], Callable[[], Reply]]

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return self.hand_over(order, inputs)


@dataclass(eq=False)
class _Begun:
    client: str
    order: Order
    inputs: Inputs
    passes: float = 0  # of one record through the model; 0 for an order that stays here
    helper_id: str | None = None
    work_id: str = ""
    reply: Reply | None = None


class HostedSites:
    """Whoever carries out an order, it is the same order, with the same reply."""

    def __init__(
        self,
        job: LeasedJob,
        files: Files,
        dispatcher: Dispatcher,
        network: Network,
        names: set[str],
    ) -> None:
        self._job, self._files, self._dispatcher, self._network = job, files, dispatcher, network
        self._datasets = {name: job.plan.hosted[name] for name in sorted(names)}
        self._begun: list[_Begun] = []
        self._own_share: list[_Begun] = []
        self._helpers: dict[str, bool] = {}
        self._seconds_a_pass: dict[str, float] = {}  # as last measured, by kind of order
        self._looked_at = self._invited_at = self._late_at = -math.inf
        self._most_helpers = self._helpers_wanted()
        self._invite(self._most_helpers)  # they then load the data while this worker does
        began = time.monotonic()
        self.sites = {name: self._load(name, each.blob) for name, each in self._datasets.items()}
        self._seconds_to_load = time.monotonic() - began
        dispatcher.before_sending = self._deal

    def _load(self, name: str, blob: Blob) -> HostedSite:
        site = self._files.hosted_site(blob, self._network, HostedSite)
        site.hand_over = partial(self._begin, name)
        return site

    @property
    def _passes_in_a_round(self) -> int:
        records = sum(dataset.records for dataset in self._datasets.values())
        return TRAINING_PASSES * records * self._network.spec.training.local_epochs

    def _helpers_wanted(self) -> int:
        settings = self._job.backend.settings
        most = min(settings.max_workers_per_job, len(self._datasets)) - 1
        if most < 1 or settings.broker_url is None or self._job.lease.is_a_check:
            return 0
        return most if self._passes_in_a_round * self._network.forward_flops >= FEWEST_FLOPS else 0

    def _invite(self, count: int) -> None:
        if count > 0 and time.monotonic() - self._invited_at > helping.INVITATION_LASTS:
            lease, keys = self._job.lease, [each.blob_key for each in self._datasets.values()]
            invitation = helping.Invitation(
                lease.job_id, lease.fence, lease.model_name, kind_of(self._network), keys
            )
            helping.invite(self._job.backend, invitation, count)
            self._invited_at = time.monotonic()

    def _look_for_helpers(self) -> None:
        if self._most_helpers and time.monotonic() - self._looked_at > LOOK_EVERY:
            self._helpers = helping.helpers_of(self._job.backend, self._job.lease)
            self._looked_at = time.monotonic()

    def are_local_steps_quicker(self) -> bool:
        """They cost more in all, which it takes several workers to make up for."""
        self._look_for_helpers()
        if (workers := len(self._helpers) + 1) <= LOCAL_STEPS_COST:
            return False
        alone = LOCAL_EXCHANGE * self._passes_in_a_round * self._costs.seconds_a_pass
        elsewhere = len(self.sites) - len(self.sites) // workers
        return alone / workers + self._costs.overhead(elsewhere) < alone / LOCAL_STEPS_COST

    @cached_property
    def _costs(self) -> shares.Costs:
        """Timed on this device and this store."""
        network, flops = self._network, self._network.flops
        weights = network.snapshot()
        records = max((site.records for site in self.sites.values()), key=len)[:TIMED_RECORDS]
        scoring = min(_seconds(partial(network.score, weights, records)) for _ in range(2))
        network.flops = flops
        with self._job.backend.blobs.workspace(self._job.model.name) as space:
            files = Files(space, self._files.device, self._job.model)
            began = time.perf_counter()
            blob = files.stage(weights)
            storing = time.perf_counter() - began
            fetching = _seconds(partial(files.weights, blob))
        return shares.Costs(scoring / len(records), storing, fetching)

    def _begin(self, client: str, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        self._begun.append(begun := _Begun(client, order, inputs))
        return partial(self._reply, begun)

    def _deal(self) -> None:
        """Once an exchange is complete, and before any of it is carried out."""
        exchange, self._begun = self._begun, []
        if not (exchange and self._most_helpers):
            return
        self._own_share = []
        self._look_for_helpers()
        for each in exchange:
            each.passes = self._passes_of(each)
        self._ask_again_if_long(exchange)
        if not self._helpers:
            return
        seconds = [each.passes * self._speed(each.order) for each in exchange]
        # A share that takes longer than the loading is worth giving to one that is still at it.
        is_long = sum(seconds) / (len(self._helpers) + 1) > self._seconds_to_load
        ready = [name for name, is_ready in self._helpers.items() if is_ready or is_long]
        dealt = shares.deal(seconds, len(ready) + 1, self._costs)
        if not any(dealt):
            return
        for each, worker in zip(exchange, dealt, strict=True):
            if worker:
                each.helper_id, key = ready[worker - 1], self._datasets[each.client].blob_key
                each.work_id = self._dispatcher.give(each.helper_id, key, each.order, each.inputs)
            else:
                self._own_share.append(each)

    def _ask_again_if_long(self, exchange: list[_Begun]) -> None:
        """Workers may have become idle. Messages that nobody takes pile up, so it sends few."""
        known = sum(e.passes * self._seconds_a_pass.get(e.order.op, 0) for e in exchange)
        if known > LONG_EXCHANGE:
            self._invite(min(self._most_helpers - len(self._helpers), len(self._helpers) + 1))

    def _speed(self, order: Order) -> float:
        return self._seconds_a_pass.get(order.op) or self._costs.seconds_a_pass

    def _passes_of(self, begun: _Begun) -> float:
        order, site = begun.order, self.sites[begun.client]
        if isinstance(order, orders.Gradient | orders.LocalSteps):
            return TRAINING_PASSES * order.count
        if not isinstance(order, orders.Train | orders.ScoreRetained):
            return 0
        retained = int((~site.selected(order.exclude)).sum())
        if isinstance(order, orders.ScoreRetained):
            return min(order.most, retained) * len(begun.inputs)
        return TRAINING_PASSES * order.share * retained * self._network.spec.training.local_epochs

    def _reply(self, begun: _Begun) -> Reply:
        self._dispatcher.send()  # so that remote sites and helpers work meanwhile
        if self._own_share:  # all of it first, or this worker would sit idle between its orders
            own, self._own_share, began = self._own_share, [], time.monotonic()
            for each in own:
                each.reply = self._carry_out(each)
            ended = time.monotonic()
            patience = max(LEAST_PATIENCE, ended - began) + self._costs.overhead(len(self.sites))
            self._late_at = ended + patience
        reply, begun.reply = begun.reply, None
        if begun.helper_id:
            reply = self._dispatcher.take(begun.work_id, until=self._late_at)
            if reply is None and self._helpers.pop(begun.helper_id, False):
                helping.dismiss(self._job, begun.helper_id)
        return reply or self._carry_out(begun)

    def _carry_out(self, begun: _Begun) -> Reply:
        began = time.perf_counter()
        reply = self.sites[begun.client].carry_out(begun.order, begun.inputs)
        if begun.passes:
            if self._network.device.type == "cuda":
                torch.cuda.synchronize()
            now = (time.perf_counter() - began) / begun.passes
            before = self._seconds_a_pass.get(begun.order.op, now)
            self._seconds_a_pass[begun.order.op] = (3 * before + now) / 4
        return reply


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
