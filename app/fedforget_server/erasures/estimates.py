"""About how much compute and time a method and its audit will take."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol import budgets
from fedforget.protocol.parameters import ASSUMED_ROUNDS
from fedforget_server.erasures import pace
from fedforget_server.erasures.pace import Pace
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.tables.jobs import Job

# Until a worker has timed the model: a small CNN's pace on two cores, for each record.
SECONDS_A_MEGABYTE_OF_WEIGHTS = 1e-4
JOB_SECONDS, SECONDS_A_MEGABYTE_MOVED, BUILDS = 0.4, 0.01, 3
# Passes over one record, forward and back. FedCARE's are its generator's and its ascent's.
FEDCARE_RECORDS, FEDCARE_ROUNDS = 38_000, 0.8
EDIT_AUDIT_ROUNDS = 4.75  # a reference, and two rounds to look for a relapse
REPLAYS = 3  # of one round at one site, in a model's first job
MOST_SCORED, MODELS_SCORED = 5000, 3


@dataclass(frozen=True)
class Estimate:
    rounds: float  # of compute, without the audit
    seconds: float


@dataclass(frozen=True)
class Estimator:
    plan: Plan
    pace: Pace
    round_records: float  # that a round trains on, without the clients that leave
    rounds_done: int  # before any of the data to forget took part

    @classmethod
    def of(cls, db: Session, plan: Plan) -> Self:
        rounds = [past.clients or plan.retained for past in plan.rounds] or [plan.retained]
        records = sum(_size(plan, n) for names in rounds for n in names if n in plan.retained)
        epochs = plan.model.spec.training.local_epochs
        return cls(plan, _pace(db, plan), max(epochs * records / len(rounds), 1), _done(plan))

    def retraining(self, rounds: int | None) -> Estimate:
        left = max((rounds or len(self.plan.rounds)) - self.rounds_done, 0)
        return self._exact(left, left * self.round_records * self.pace.training)

    def auto(self, rounds: int | None) -> Estimate:
        plan, timed = self.plan, self.pace
        rounds = rounds or len(plan.rounds) or ASSUMED_ROUNDS
        held = max(sum(_size(plan, name) for name in plan.retained), 1)
        if timed.trains_only_its_head:
            return self._exact(held / self.round_records / 3, held * timed.scoring)
        share = budgets.planned_share(
            rounds * self.round_records / held,
            is_fine_tuning=timed.is_fine_tuning,
            takes_local_steps=bool(plan.retained & plan.remote - plan.hosted.keys()),
            left=max(rounds - self.rounds_done, 1) / rounds,
        )
        seconds = max(share * rounds * self.round_records * timed.lockstep, timed.least_lockstep)
        return self._exact(seconds / timed.lockstep / self.round_records, seconds)

    def conda(self, *, recovers: bool, is_audited: bool) -> Estimate:
        rounds = budgets.RECOVERY_EPOCHS * recovers
        seconds = max(rounds * self.round_records * self.pace.lockstep, self.pace.least_lockstep)
        return self.edit(rounds, seconds * recovers, is_audited=is_audited)

    def fedcare(self, *, is_audited: bool) -> Estimate:
        records = FEDCARE_RECORDS + FEDCARE_ROUNDS * self.round_records
        seconds = records * self.pace.training
        return self.edit(records / self.round_records, seconds, is_audited=is_audited)

    def edit(self, rounds: float, seconds: float, *, is_audited: bool) -> Estimate:
        audit = EDIT_AUDIT_ROUNDS * self.round_records * self.pace.training * is_audited
        return self._whole_job(rounds, seconds + audit)

    def _exact(self, rounds: float, seconds: float) -> Estimate:
        plan = self.plan
        sizes = [_size(plan, name) for name in plan.retained & plan.sites]
        if sizes and not any(plan.clients[name].replayed for name in plan.retained & plan.sites):
            seconds += REPLAYS * min(sizes) * self.pace.training
        return self._whole_job(rounds, seconds)

    def _whole_job(self, rounds: float, seconds: float) -> Estimate:
        plan = self.plan
        leavers = sum(_size(plan, name) for name in plan.forget.clients)
        groups = plan.holdout.records if plan.holdout else 0, leavers, self.round_records / 3
        scored = MODELS_SCORED * sum(min(each, MOST_SCORED) for each in groups)
        moved = 2 * plan.original.size + sum(each.blob.size for each in plan.hosted.values())
        seconds += scored * self.pace.scoring + BUILDS * self.pace.building
        seconds += JOB_SECONDS + SECONDS_A_MEGABYTE_MOVED * moved / 2**20
        return Estimate(round(rounds, 2), round(seconds, 1))


def _size(plan: Plan, client: str) -> float:
    if client in plan.hosted:
        return plan.hosted[client].records
    return plan.clients[client].examples if client in plan.clients else 0


def _done(plan: Plan) -> int:
    if not (plan.model.clean_start and plan.exclude.is_whole_clients):
        return 0
    is_clean = (
        past.clients and plan.exclude.clients.isdisjoint(past.clients) for past in plan.rounds
    )
    return sum(1 for _ in takewhile(bool, is_clean))


def _pace(db: Session, plan: Plan) -> Pace:
    """Remote sites have machines of their own, which only a job or a check has timed."""
    timed = select(Job.seconds_per_example).filter_by(model_name=plan.model.name)
    last = db.scalars(
        timed.where(Job.seconds_per_example.is_not(None)).order_by(Job.position.desc()).limit(1)
    ).first()
    if (found := pace.known(plan.model)) is None:
        each = last or SECONDS_A_MEGABYTE_OF_WEIGHTS * plan.original.size / 2**20
        return Pace(0, each, each / 3, each, 0, plan.model.spec.has_frozen_parameters)
    if last and plan.remote - plan.hosted.keys():
        return replace(found, training=last, scoring=last / 3, lockstep=last)
    return found
