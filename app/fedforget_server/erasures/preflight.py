"""Which methods can serve a plan, what the others lack, and about how long each takes."""

from sqlalchemy.orm import Session

from fedforget.protocol.api.models import PrivacySign
from fedforget.protocol.api.requests import MethodOption, Preflight
from fedforget.protocol.parameters import (
    AutoParameters,
    CondaParameters,
    ExternalParameters,
    FedcareParameters,
    Method,
    Parameters,
    PipelineParameters,
    RetrainParameters,
    sites_needed,
)
from fedforget.protocol.spec import listed
from fedforget_server.core.problems import ConflictError
from fedforget_server.erasures import pace
from fedforget_server.erasures.estimates import Estimate, Estimator
from fedforget_server.erasures.planning import Plan
from fedforget_server.registry.checkpoints import file_of, get_checkpoint
from fedforget_server.registry.tables.models import Model

FIRST_METHODS: dict[Method, Parameters] = {
    "auto": AutoParameters(),
    "conda": CondaParameters(),
    "fedcare": FedcareParameters(),
    "retrain": RetrainParameters(),
    "pipeline": PipelineParameters(),
}
PRIVACY_SIGNS: dict[PrivacySign, str] = {
    "no-updates": "a round was recorded with no client's update",
    "identical-updates": "all the clients of a round sent the same update",
    "secure-aggregation": "Flower's secure aggregation was in use",
    "differential-privacy": "Flower's differential privacy was in use",
}


def missing_for(plan: Plan, parameters: Parameters) -> list[str]:
    has_sites_train = isinstance(
        parameters, AutoParameters | FedcareParameters | RetrainParameters
    ) or (isinstance(parameters, CondaParameters) and parameters.recovery_rounds)
    if has_sites_train and (why := why_sites_may_not_train(plan.model)):
        return [why]
    match parameters:
        case CondaParameters():
            recovery = _no_quorum(plan, parameters) if parameters.recovery_rounds else []
            return _no_history(plan) + recovery
        case FedcareParameters():
            return _no_classes(plan) or _no_data_or_quorum(plan, parameters) + _shielded(
                plan, parameters
            )
        case PipelineParameters():
            return _no_schedule(plan, parameters.rounds)
        case RetrainParameters():
            return _no_retraining(plan, parameters)
        case AutoParameters():
            if parameters.require_passed:
                return _no_retraining(plan, parameters)
            exact, conda = _no_quorum(plan, parameters), _no_history(plan)
            return conda + exact if conda and exact else []
        case ExternalParameters():
            return []


def why_sites_may_not_train(model: Model) -> str | None:
    if model.privacy:
        return (
            "the model is declared private, so no site may be asked for an update of its own. "
            'Use method "pipeline"'
        )
    if model.privacy is None and model.privacy_sign:
        return (
            f"{PRIVACY_SIGNS[model.privacy_sign]}, so training may be private, and retraining here "
            f"would not be. Either declare it (`fedforget declare {model.name} --privacy "
            "secure-aggregation`, or `differential-privacy`), and retrain in your own pipeline; or "
            "declare that there is none (`--privacy none`)"
        )
    return None


def _no_classes(plan: Plan) -> list[str]:
    if plan.model.spec.has_classes:
        return []
    task = plan.model.spec.task
    return [f"FedCARE ascends on each record's class, and in task {task} a record has no one class"]


def _shielded(plan: Plan, parameters: Parameters) -> list[str]:
    leavers = sorted(plan.forget.clients & plan.remote - plan.hosted.keys())
    if not leavers or parameters.send_to_leaver:
        return []
    return [
        f"remote client {listed(leavers)} is leaving, and is sent no new weights unless the "
        'parameter "send_to_leaver" allows it'
    ]


def _no_retraining(plan: Plan, parameters: AutoParameters | RetrainParameters) -> list[str]:
    return _no_schedule(plan, parameters.rounds) + _no_quorum(plan, parameters)


def _no_data_or_quorum(plan: Plan, parameters: Parameters) -> list[str]:
    return _no_data_to_forget(plan) + _no_quorum(plan, parameters)


def _no_history(plan: Plan) -> list[str]:
    if not plan.forget.is_whole_clients:
        others = f" (request {listed(plan.also_forgets)} goes with it)" if plan.also_forgets else ""
        return [f"ConDa removes only whole clients, not records or classes{others}"]
    if lacking := sorted(plan.forget.clients - plan.sums.keys()):
        return [f"there is no recorded history of client {listed(lacking)} in the current weights"]
    return []


def _no_data_to_forget(plan: Plan) -> list[str]:
    if lacking := sorted(plan.forget.named_clients - plan.sites):
        return [f"client {listed(lacking)} has no uploaded data set and no site agent"]
    return []


def _no_quorum(plan: Plan, parameters: Parameters) -> list[str]:
    needed = sites_needed(parameters.quorum, len(plan.retained))
    if len(plan.retained & plan.sites) >= needed:
        return []
    return [
        f"{needed} of the {len(plan.retained)} remaining clients must have an uploaded data set "
        f"or a site agent, and these have neither: {listed(sorted(plan.retained - plan.sites))}"
    ]


def _no_schedule(plan: Plan, rounds: int | None) -> list[str]:
    if plan.rounds or rounds:
        return []
    return ['no round was recorded, so retraining needs the parameter "rounds"']


def check(db: Session, plan: Plan, method: Method, parameters: Parameters) -> None:
    if isinstance(parameters, ExternalParameters):
        file_of(get_checkpoint(db, parameters.checkpoint, plan.model.name))
    if (missing := missing_for(plan, parameters)) and not plan.is_done_already:
        raise ConflictError(
            "method-unavailable", f'Method "{method}" cannot run: {"; ".join(missing)}.'
        )


def preflight(db: Session, plan: Plan, method: Method, parameters: Parameters) -> Preflight:
    """Every method with its defaults, and the one that was asked for with its parameters."""
    audit_missing = _no_data_or_quorum(plan, parameters) + _shielded(plan, parameters)
    if plan.holdout is None:
        audit_missing.append("there is no hold-out")
    options, estimator = [], Estimator.of(db, plan)
    for name, given in {**FIRST_METHODS, method: parameters}.items():
        if name == "auto" and plan.model.privacy:  # for which it means the pipeline
            given = parameters if method == "pipeline" else PipelineParameters()
        missing = missing_for(plan, given)
        cost = None if missing else _estimate(estimator, given, is_audited=not audit_missing)
        is_timed = not isinstance(given, PipelineParameters)
        options.append(
            MethodOption(
                method=name,
                available=not missing,
                missing=missing,
                rounds_of_compute=cost.rounds if cost else None,
                seconds=cost.seconds if cost and is_timed else None,
            )
        )
    is_measured = pace.known(plan.model) is not None
    return Preflight(methods=options, audit_missing=audit_missing, is_measured=is_measured)


def _estimate(estimator: Estimator, parameters: Parameters, *, is_audited: bool) -> Estimate:
    plan = estimator.plan
    can_train = not (_no_quorum(plan, parameters) or why_sites_may_not_train(plan.model))
    match parameters:
        case RetrainParameters() | PipelineParameters():
            return estimator.retraining(parameters.rounds)
        case AutoParameters() if can_train:
            return estimator.auto(parameters.rounds)
        case FedcareParameters():
            return estimator.fedcare(is_audited=is_audited)
        case CondaParameters():
            recovers = parameters.recover and not parameters.recovery_rounds and can_train
            return estimator.conda(recovers=recovers, is_audited=is_audited)
    return estimator.edit(0, 0, is_audited=is_audited)
