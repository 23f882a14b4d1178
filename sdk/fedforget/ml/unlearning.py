"""One job's mathematics: a method, its audit, and a full retraining where that is called for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fedforget.errors import FedforgetError
from fedforget.ml.audit.quality import RECALL_TOLERANCE
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.context import JobContext, MemoryCache, Meter, Start, Unlearned
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.federation.replies import DivergedError
from fedforget.ml.federation.rounds import Federation, QuorumError
from fedforget.ml.methods import operating_point
from fedforget.ml.methods.auto import auto, escalated
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.methods.retrain import retrain
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, as_registered, for_computing, is_finite
from fedforget.protocol.findings import Assumption, Cost, Findings
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.parameters import (
    AutoParameters,
    CondaParameters,
    FedcareParameters,
    Parameters,
    RetrainParameters,
)

Method = Callable[[JobContext], Unlearned]


@dataclass(frozen=True)
class Audited:
    weights: Weights  # in their registered types
    unlearned: Unlearned
    ledger: Ledger
    findings: Findings
    audit_cost: Cost


def method_for(parameters: Parameters) -> Method:
    match parameters:
        case AutoParameters():
            return partial(auto, parameters=parameters)
        case CondaParameters():
            return partial(conda, parameters=parameters)
        case FedcareParameters():
            return partial(fedcare, parameters=parameters)
        case RetrainParameters():
            return partial(retrain, rounds=parameters.rounds)
    raise ValueError("A checkpoint that was made elsewhere has no method here.")


def unchanged(job: JobContext) -> Unlearned:
    """For data that an earlier request has dealt with. The audit judges the weights anew."""
    if job.start and job.start.is_finished:
        why = "stored weights are already what retraining would make"
        return Unlearned(job.untrained("unchanged"), [{"step": "reuse", "why": why}])
    why = "an earlier request's edit aimed at this data, and this method can do no more"
    return Unlearned(job.original, [{"step": "reuse", "why": why}], spared_a_share=True)


@dataclass(frozen=True)
class Unlearning:
    job: JobContext
    parameters: Parameters
    audit_holdout: Records | None
    probes: Mapping[str, Records]
    given: Sequence[Assumption] = ()
    classes: Sequence[str] = ()
    absent: int | None = None  # see `audit`

    def run(self, method: Method) -> Audited:
        first = self._audited(method)
        if not isinstance(self.parameters, AutoParameters):
            return first
        first = self._with_recall_restored(self._trained_longer(first, method))
        if not (why := self._reason_to_retrain(self.parameters, first)):
            return first
        second = self._audited(partial(retrain, rounds=self.parameters.rounds))
        second = self._with_recall_restored(second)
        both = first.audit_cost + second.audit_cost
        # A retraining that does no better is no reason to give up the first result.
        if not self.parameters.require_passed and _is_better(first.findings, second.findings):
            step = {"step": "auto", "why": f"{why}, but a full retraining did no better"}
            tried = replace(first.unlearned, steps=[*first.unlearned.steps, step])
            return replace(first, unlearned=tried, audit_cost=both)
        unlearned = escalated(first.unlearned, why, second.unlearned)
        return replace(second, unlearned=unlearned, audit_cost=both)

    def _audited(self, method: Method) -> Audited:
        with self.job.federation.aside() as ledger:
            unlearned = method(self.job)
        return self._audit(unlearned, ledger, partial(self._control, method))

    def _trained_longer(self, first: Audited, method: Method) -> Audited:
        """The audit has more of the hold-out, and sees losses that the method could not."""
        utility, go_on = first.findings.utility, first.unlearned.go_on
        if not (go_on and utility) or utility.outcome in {"kept", "explained"}:
            return first
        if utility.drop.value <= utility.tolerance / 2:
            return first
        with self.job.federation.aside() as ledger:
            ledger.include(first.ledger)
            longer = escalated(first.unlearned, "the audit found a loss, so it trained on", go_on())
        second = self._audit(longer, ledger, partial(self._control, method))
        return replace(second, audit_cost=first.audit_cost + second.audit_cost)

    def _with_recall_restored(self, first: Audited) -> Audited:
        """Only for new weights that rank every class well, and would fail on recall."""
        utility = first.findings.utility
        is_an_edit = first.ledger.sources & {"original", "upload"}
        if is_an_edit or not utility or utility.outcome != "damaged":
            return first
        if {loss.measure for loss in utility.class_losses} != {"recall"}:
            return first
        slack = RECALL_TOLERANCE * self.parameters.tolerance
        if not (moved := operating_point.restored(self.job, first.unlearned, slack)):
            return first
        second = self._audit(moved, first.ledger, None)
        reasons = [*second.findings.reasons, operating_point.NOTE]
        second = replace(second, findings=replace(second.findings, reasons=reasons))
        better = second if _is_better(second.findings, first.findings) else first
        return replace(better, audit_cost=first.audit_cost + second.audit_cost)

    def _audit(
        self, unlearned: Unlearned, ledger: Ledger, control: Callable[[], Weights | None] | None
    ) -> Audited:
        """What is audited is what is delivered: the weights in their registered types."""
        job = self.job
        weights = as_registered(unlearned.weights, job.network.exchanged)
        if not is_finite(weights):
            raise FedforgetError("The method diverged to NaN or infinity. Check its parameters.")
        meter = Meter(job.federation)
        findings = audit(
            replace(job, holdout=self.audit_holdout, spare_holdout=job.holdout),
            for_computing(weights, job.network.device),
            self.probes,
            ledger,
            given=self.given,
            tolerance=self.parameters.tolerance,
            control=control,
            classes=self.classes,
            absent=self.absent,
            early=unlearned.early,
            only_spared=unlearned.spared_a_share,
        )
        if unlearned.caveat:
            first = [unlearned.caveat] if findings.verdict == "passed" else []
            reasons = dict.fromkeys([*first, *findings.reasons, unlearned.caveat])
            findings = replace(findings, reasons=list(reasons))
        return Audited(weights, unlearned, ledger, findings, meter.read())

    def _control(self, method: Method) -> Weights | None:
        """The same training, with the data. Its weights are scored, and never stored."""
        job, federation = self.job, self.job.federation
        if not (
            isinstance(self.parameters, AutoParameters | RetrainParameters)
            and _can_put_back(federation)
        ):
            return None
        start = job.start
        if method is unchanged:  # what is reused was trained by the method that was asked for
            method = method_for(self.parameters)
            start = Start(job.declared_start) if job.declared_start else None
        together = federation.with_the_data()
        control = replace(
            job,
            federation=together,
            start=start,
            cache=MemoryCache(),
            report=lambda _, done: job.report("auditing: training with the data", done),
        )
        try:
            return method(control).weights
        except (QuorumError, DivergedError):
            return None
        finally:
            federation.exchanges += together.exchanges

    def _reason_to_retrain(self, parameters: AutoParameters, first: Audited) -> str | None:
        steps, findings = [step["step"] for step in first.unlearned.steps], first.findings
        if "retrain" in steps or findings.verdict == "passed":
            return None
        if parameters.require_passed:
            return f"the verdict was {findings.verdict}, and passed is required"
        can_retrain = bool(parameters.rounds or self.job.federation.recorded)
        utility = findings.utility
        is_worse = utility and (utility.class_losses or utility.drop.value > utility.tolerance)
        is_worth_it = is_worse and utility and utility.outcome != "explained"
        if (
            {"lockstep retraining", "head retraining"}.intersection(steps)
            and is_worth_it
            and can_retrain
            and parameters.max_cost >= 2
        ):
            return "the audit found it worse than the original"
        return None


def _can_put_back(federation: Federation) -> bool:
    """Whether every site that holds the data would train with it once more."""
    return federation.forget.named_clients <= federation.census.keys() and all(
        not federation.is_shielded(name)
        and (name not in federation.remote or census.forgotten >= FEWEST_SCORED)
        for name, census in federation.census.items()
        if census.forgotten
    )


def _is_better(one: Findings, other: Findings) -> bool:
    order = ["passed", "inconclusive", "failed"]
    return order.index(one.verdict) < order.index(other.verdict)
