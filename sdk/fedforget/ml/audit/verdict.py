"""From what was found to a verdict, with its reasons in the order that a reader needs them."""

from collections.abc import Mapping, Sequence

from fedforget.ml.audit.rules import MEMBERSHIP_RULES, PROOFS, Subject
from fedforget.protocol.findings import (
    ACCURACY,
    CLASS_MEASURES,
    Assumption,
    Check,
    Measure,
    Utility,
    Verdict,
)
from fedforget.protocol.spec import listed

# The tests that can find data in weights that are said never to have seen it. An unseen class can
# stand out to an honest model, so `class-output` is not among them.
CONTRADICTIONS = {*MEMBERSHIP_RULES, "class-recall", "probe", "canaries"}
SILENT = {"no-signal", "reported"}


def decide(
    checks: Sequence[Check],
    subjects: Mapping[Subject, str | None],
    utility: Utility | None,
    assumptions: Sequence[Assumption] = (),
    *,
    exact: bool,
    absent: int = 0,
    classes: Sequence[str] = (),
    measure: Measure = ACCURACY,
) -> tuple[Verdict, list[str]]:
    """`subjects` are all that must be cleared, each with the reason if it could not be tested.

    `absent` is how many remaining clients took no part, and `classes` are the classes' names.
    """
    names = {str(index): name for index, name in enumerate(classes)}
    faults = [] if exact else [_remains(check) for check in checks if check.outcome == "remains"]
    doubts = [
        f"An assumption is in doubt: {_sentence(a)}" for a in assumptions if a.status == "in-doubt"
    ]
    doubts += _contradictions(checks, assumptions) if exact else _doubts(checks, subjects)
    if utility is None:
        doubts.append(f"There is no data to measure {measure.name} on. Upload a hold-out.")
    elif utility.outcome == "damaged":
        faults.append(
            f"The model is damaged: {_loss(utility, names, measure)}.{_of_the_control(utility)}"
        )
    elif utility.outcome == "unclear":
        doubts.append(_unclear(utility, absent, measure))
    if faults:
        return "failed", list(dict.fromkeys([*faults, *doubts] if exact else faults))
    if doubts:
        return "inconclusive", list(dict.fromkeys(doubts))
    assert utility
    finding = (
        "The model was trained anew without the data"
        if exact
        else "Tests that find the data in the original do not find it in the result, before or "
        "after more training"
    )
    caveats = _caveats(utility, assumptions, absent if exact else 0, names, measure)
    if utility.outcome == "explained":
        return "passed", [*caveats, f"{finding}."]
    return "passed", [*caveats, f"{finding}, and {measure.name} is kept."]


def _caveats(
    utility: Utility,
    assumptions: Sequence[Assumption],
    absent: int,
    names: Mapping[str, str],
    measure: Measure,
) -> list[str]:
    """What a reader has to know before taking `passed` at its word."""
    caveats = []
    if utility.outcome == "explained":
        caveats.append(
            "The model is worse, by what the erased data was worth: "
            f"{_loss(utility, names, measure)}. "
            "The same training with the data reaches the original's quality."
        )
    if utility.without_records:
        gone = listed([names.get(label, label) for label in utility.without_records])
        caveats.append(
            f"No record of class {gone} stays, so the model can no longer be relied on for it."
        )
    if absent:
        caveats.append(
            f"{absent} of the remaining clients took no part, so the result lacks their data too."
        )
    untested = [a for a in assumptions if a.status == "untested"]
    return caveats + [f"An assumption was not confirmed: {_sentence(a)}" for a in untested]


def _sentence(assumption: Assumption) -> str:
    statement = assumption.statement
    return f"{statement[0].lower()}{statement[1:]} {assumption.note}".strip()


def _contradictions(checks: Sequence[Check], assumptions: Sequence[Assumption]) -> list[str]:
    """A test that finds the data outranks whatever says that it cannot be there."""
    found = [
        check.test
        for check in checks
        if check.test in CONTRADICTIONS
        and check.rule
        and check.scores["result"].low > check.rule.found_above
    ]
    if not found:
        return []
    suspects = [a.name for a in assumptions if a.status != "tested" and a.name != "hold-out"]
    return [
        f"The training was to leave the data out, yet a test ({found[0]}) finds it in the result. "
        "Either another site, or the rest of this one, holds the same records or ones that teach "
        f"the same, or one of these assumptions is false: {listed(suspects)}."
    ]


def _loss(utility: Utility, names: Mapping[str, str], measure: Measure) -> str:
    is_overall = utility.drop.value > utility.tolerance
    parts = [f"{measure.name} {_change(utility.drop.value, measure)}"] if is_overall else []
    parts += [
        f"{CLASS_MEASURES[loss.measure]} of class "
        f'"{names.get(loss.label, loss.label)}" fell by {_points(loss.drop.value)}'
        for loss in utility.class_losses[:5]
    ]
    return ", and ".join(parts)


def _of_the_control(utility: Utility) -> str:
    if utility.control_drop is None:
        return ""
    return (
        " The same training with the data falls short too, so the cause lies elsewhere: "
        "perhaps in a part of the recipe that was not registered."
    )


def _unclear(utility: Utility, absent: int, measure: Measure) -> str:
    if absent and utility.measured_on != "hold-out":
        return (
            f"There is no hold-out, and {absent} of the remaining clients did not answer, so a "
            "loss on their data would not show. Upload a hold-out, or start their sites."
        )
    hold_out = "A larger hold-out" if utility.measured_on == "hold-out" else "A hold-out"
    return (
        f"Its {measure.name} {_change(utility.drop.value, measure)}, and may be worse by more than "
        f"the {_amount(utility.tolerance, measure)} allowed. {hold_out} would settle it."
    )


def _doubts(checks: Sequence[Check], subjects: Mapping[Subject, str | None]) -> list[str]:
    doubts = [
        f"A test ({check.test}) neither finds the data in the result nor rules it out. "
        "More records to test or to compare with, or retraining, would settle it."
        for check in checks
        if check.outcome == "unclear" and subjects.get(_subject(check)) is None
    ]
    speaking = {_subject(c) for c in checks if c.test in PROOFS and c.outcome not in SILENT}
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


def _change(drop: float, measure: Measure) -> str:
    return f"{'fell' if measure.is_a_fall(drop) else 'rose'} by {_amount(abs(drop), measure)}"


def _amount(fraction: float, measure: Measure) -> str:
    return f"{fraction:.1%}" if measure.is_relative else _points(fraction)


def _points(fraction: float) -> str:
    return f"{100 * fraction:.1f} points"
