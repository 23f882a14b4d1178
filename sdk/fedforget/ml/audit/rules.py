"""From scores to what each test found. docs/audit.md states these rules in words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedforget.protocol.findings import ByModel, Check, Estimate, Outcome, Rule, SubjectKind

MEMBERSHIP_RULES = {
    # Fewer than 18 records cannot clear it: so few can all be flipped with the trigger still live.
    "implausible-labels": Rule(found_above=0.25, clear_below=0.18, clear_value=0.08),
    "calibrated-membership": Rule(found_above=0.55, clear_below=0.62, clear_value=0.53),
}
# For a start that is tested without a reference. A site's records may simply be easy, hence high.
LOSS_RULE = Rule(found_above=0.65, clear_below=0.65, clear_value=0.65)
CANARY_RULE = Rule(found_above=0.65, clear_below=0.72, clear_value=0.62)
RECALL_RULE = Rule(found_above=0.10, clear_below=0.30, clear_value=0.01)
OUTPUT_SHARE = 0.7  # of the way from the reference's AUC to the original's
LEAST_OUTPUT_GAP = 0.2  # of the way from the reference's AUC to 1
OUTPUT_AUC_WITHOUT_REFERENCE = 0.7
OVER_FORGOTTEN_BELOW, OVER_FORGOTTEN_FALL = 0.35, 0.15
LINGERING_ABOVE = 0.90
MOST_LEFT = 0.05  # of the implausible labels that the original gave
PROBE_SLACK, MOST_PROBE_EXCUSE = 0.10, 0.5

# Only these can clear a subject. The others can only stand in the way.
PROOFS = {*MEMBERSHIP_RULES, "class-output", "canaries"}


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
        before, after = labels.scores["original"], labels.scores["result"]
        if labels.outcome == "cleared" and after.value > MOST_LEFT * before.value:
            checks[labels.test] = replace(labels, outcome="unclear")
        # Such labels can be pushed just past the boundary, with the lesson still in the weights.
        margins = checks.get("implausible-margins")
        if margins and any(estimate.value > LINGERING_ABOVE for estimate in _after(margins.scores)):
            checks[margins.test] = replace(margins, outcome="unclear")
    elif overdone := checks.get("over-forgetting"):
        # Not judged beside wrong labels, on which an honest model scores low too.
        before, after = overdone.scores["original"], overdone.scores["result"]
        if after.high < min(OVER_FORGOTTEN_BELOW, before.value - OVER_FORGOTTEN_FALL):
            checks[overdone.test] = replace(overdone, outcome="remains")
    return list(checks.values())


def canary_check(client: str, scores: ByModel) -> Check:
    """Far below chance is no better than far above: something has pushed them there."""
    check = Subject("client", client).judged("canaries", scores, CANARY_RULE)
    is_pushed = scores["result"].value < 1 - CANARY_RULE.clear_value
    return replace(check, outcome="unclear") if is_pushed else check


def output_rule(scores: ByModel) -> Rule:
    """A model that never saw a class still ranks it above chance, by an amount that varies."""
    reference = scores.get("reference")
    unseen = max(reference.value, 0.5) if reference else OUTPUT_AUC_WITHOUT_REFERENCE
    # A gap too small to tell anything by leaves the original below the threshold: no signal.
    gap = max(scores["original"].value - unseen, LEAST_OUTPUT_GAP * (1 - unseen))
    threshold = unseen + OUTPUT_SHARE * gap
    return Rule(threshold, threshold, threshold)


def probe_rule(scores: ByModel, chance: float) -> Rule:
    reference = scores.get("reference")
    # A reference that matches most of a probe has been taught it too, and is no excuse.
    unseen = min(reference.high, MOST_PROBE_EXCUSE) if reference else 0
    threshold = max(unseen, chance) + PROBE_SLACK
    return Rule(threshold, threshold, threshold)


def of_the_start(check: Check) -> Check:
    """A test that was run with the declared start in the original's place."""
    assert check.rule
    score = check.scores["original"]
    outcome: Outcome = "remains" if score.low > check.rule.found_above else "no-signal"
    return Check(check.test, "start", check.subject, {"start": score}, outcome, check.rule)
