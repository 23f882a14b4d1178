"""From scores to a verdict. docs/audit.md states these rules in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedforget.ml.federation.utility import TOLERANCE
from fedforget.protocol.findings import ByModel, Check, Estimate, Outcome, Rule, Utility, Verdict

MEMBERSHIP_RULES = {
    # Fewer than 18 records cannot clear it: so few can all be flipped with the trigger still live.
    "implausible-labels": Rule(found_above=0.25, clear_below=0.18, clear_value=0.08),
    "calibrated-membership": Rule(found_above=0.55, clear_below=0.62, clear_value=0.53),
}
RECALL_RULE = Rule(found_above=0.10, clear_below=0.30, clear_value=0.01)
OUTPUT_SHARE = 0.7  # of the way from the reference's AUC to the original's
LEAST_OUTPUT_GAP = 0.2  # of the way from the reference's AUC to 1
OUTPUT_AUC_WITHOUT_REFERENCE = 0.7
OVER_FORGOTTEN_BELOW, OVER_FORGOTTEN_FALL = 0.35, 0.15
LINGERING_ABOVE = 0.90
PROBE_SLACK = 0.10

# Only these can clear a subject. The others can only stand in the way.
PROOFS = {*MEMBERSHIP_RULES, "class-output"}

SubjectKind = Literal["client", "class", "probe"]


@dataclass(frozen=True)
class Subject:
    kind: SubjectKind
    name: str

    def reported(self, test: str, scores: ByModel) -> Check:
        return Check(test, self.kind, self.name, scores, "reported")

    def judged(self, test: str, scores: ByModel, rule: Rule) -> Check:
        return Check(test, self.kind, self.name, scores, outcome_of(scores, rule), rule)


def _after(scores: ByModel) -> list[Estimate]:
    return [scores[name] for name in ("result", "relapsed") if name in scores]


def outcome_of(scores: ByModel, rule: Rule) -> Outcome:
    after = _after(scores)
    is_found_after = any(estimate.low > rule.found_above for estimate in after)
    if not scores["original"].low > rule.found_above:
        return "unclear" if is_found_after else "no-signal"
    if is_found_after:
        return "remains"
    is_clear = all(e.high < rule.clear_below and e.value <= rule.clear_value for e in after)
    return "cleared" if is_clear and "relapsed" in scores else "unclear"


def without_need_of_relapse(check: Check) -> Check:
    """For weights that never saw the data, and so have nothing to regain."""
    if check.rule is None:
        return check
    scores = {**check.scores, "relapsed": check.scores["result"]}
    return replace(check, outcome=outcome_of(scores, check.rule))


def record_checks(client: str, scores: Mapping[str, ByModel]) -> list[Check]:
    subject = Subject("client", client)
    checks = {
        test: subject.judged(test, by_model, MEMBERSHIP_RULES[test])
        if test in MEMBERSHIP_RULES
        else subject.reported(test, by_model)
        for test, by_model in scores.items()
        if test != "accuracy"
    }
    labels = checks.get("implausible-labels")
    if labels and labels.outcome != "no-signal":
        # Such labels can be pushed just past the boundary, with the lesson still in the weights.
        margins = checks["implausible-margins"]
        if any(estimate.value > LINGERING_ABOVE for estimate in _after(margins.scores)):
            checks[margins.test] = replace(margins, outcome="unclear")
    elif overdone := checks.get("over-forgetting"):
        # Not judged beside wrong labels, on which an honest model scores low too.
        before, after = overdone.scores["original"], overdone.scores["result"]
        if after.high < min(OVER_FORGOTTEN_BELOW, before.value - OVER_FORGOTTEN_FALL):
            checks[overdone.test] = replace(overdone, outcome="remains")
    return list(checks.values())


def output_rule(scores: ByModel) -> Rule:
    """A model that never saw a class still ranks it above chance, by an amount that varies."""
    reference = scores.get("reference")
    unseen = max(reference.value, 0.5) if reference else OUTPUT_AUC_WITHOUT_REFERENCE
    # A gap too small to tell anything by leaves the original below the threshold: no signal.
    gap = max(scores["original"].value - unseen, LEAST_OUTPUT_GAP * (1 - unseen))
    threshold = unseen + OUTPUT_SHARE * gap
    return Rule(threshold, threshold, threshold)


def probe_rule(scores: ByModel, num_classes: int) -> Rule:
    reference = scores.get("reference")
    threshold = max(reference.high if reference else 0, 1 / num_classes) + PROBE_SLACK
    return Rule(threshold, threshold, threshold)


def judge_utility(measured_on: Literal["hold-out", "retained records"], drop: Estimate) -> Utility:
    if drop.low > TOLERANCE:
        return Utility(measured_on, drop, TOLERANCE, "damaged")
    is_kept = drop.value <= TOLERANCE and drop.high <= 2 * TOLERANCE
    return Utility(measured_on, drop, TOLERANCE, "kept" if is_kept else "unclear")


def decide(
    checks: Sequence[Check],
    subjects: Mapping[Subject, str | None],
    utility: Utility | None,
    *,
    exact: bool,
) -> tuple[Verdict, list[str]]:
    """`subjects` are all that must be cleared, each with the reason if it could not be tested."""
    faults = [] if exact else [_remains(check) for check in checks if check.outcome == "remains"]
    if utility and utility.outcome == "damaged":
        faults.append(f"The model is damaged: accuracy fell by {_points(utility.drop.value)}.")
    if faults:
        return "failed", list(dict.fromkeys(faults))
    doubts = [] if exact else _doubts(checks, subjects)
    if utility is None:
        doubts.append("There is no data to measure accuracy on. Upload a hold-out.")
    elif utility.outcome == "unclear":
        doubts.append(
            f"Accuracy changed by {_points(-utility.drop.value)}, and may have fallen by more than "
            f"the {_points(TOLERANCE)} allowed. A larger hold-out would settle it."
        )
    if doubts:
        return "inconclusive", list(dict.fromkeys(doubts))
    if not exact:
        return "passed", [
            "Tests that find the data in the original do not find it in the result, before or "
            "after more training, and accuracy is kept."
        ]
    reasons = ["The model was trained anew without the data, and accuracy is kept."]
    if any(check.outcome == "remains" for check in checks):
        reasons.append("A test still responds, so data that remains may teach the same thing.")
    return "passed", reasons


def _doubts(checks: Sequence[Check], subjects: Mapping[Subject, str | None]) -> list[str]:
    doubts = [
        f"A test ({check.test}) neither finds the data in the result nor rules it out. "
        "More records to test or to compare with, or retraining, would settle it."
        for check in checks
        if check.outcome == "unclear" and subjects.get(_subject(check)) is None
    ]
    speaking = {_subject(c) for c in checks if c.test in PROOFS and c.outcome != "no-signal"}
    for subject, untested in subjects.items():
        if untested:
            doubts.append(untested)
        elif subject not in speaking:
            doubts.append(
                f"No test finds the data of a {subject.kind} in the original, so silence on the "
                "result is no evidence. Retraining would settle it."
            )
    return doubts


def _subject(check: Check) -> Subject:
    return Subject(check.subject_kind, check.subject)


def _remains(check: Check) -> str:
    if check.rule is None:
        return "The result is so much worse on these records than on others that it reveals them."
    is_there_now = check.scores["result"].low > check.rule.found_above
    when = "in the result" if is_there_now else "again after a little ordinary training"
    return f"Influence remains: a test ({check.test}) finds it {when}."


def _points(fraction: float) -> str:
    return f"{100 * fraction:.1f} points"
