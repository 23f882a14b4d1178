"""One request's part of a job that audited the data of several.

Its report holds its own verdict, and no figure that was measured on another request's records.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fedforget.protocol.assumptions import CLEAN_START
from fedforget.protocol.findings import Assumption, NotRun, Verdict

Work = dict[str, Any]  # what a job did and found, as a report has it

ORDERS_ON_THE_DATA = {"bind", "score-forgotten", "ascend"}
TESTED_TOGETHER = (
    "Its records were tested together with other requests' at the same site, so a trace of them "
    "could have been missed. Retraining would settle it."
)
MAY_BE_ANOTHERS = "The job audited other requests' data too, and the cause may lie there."
MAY_BE_OF_ANOTHERS = "That may be so only of another request's data."
NOT_TESTED_ALONE = "No test of them was run on this request's data alone."
NOT_SHOWN = NotRun(
    "membership tests of this request's records alone",
    "They were tested together with other requests' at the same site. Those figures are not shown.",
)


@dataclass(frozen=True)
class Part:
    """Sites go by their pseudonyms."""

    assumptions: tuple[Assumption, ...] = ()  # that concern its own data
    is_all: bool = True  # the job audited no other data
    asked: tuple[str, ...] = ()  # the sites that were asked about its data
    tested_alone: tuple[
        str, ...
    ] = ()  # those where the records to forget were its own, and no more
    is_pooled: bool = False  # at some site, they were more


def stored(parts: Mapping[str, Part]) -> list[dict[str, Any]]:
    """Most requests of a large batch have the same one."""
    sharing = defaultdict[Part, list[str]](list)
    for request_id, part in parts.items():
        sharing[part].append(request_id)
    return [{"requests": requests, **asdict(part)} for part, requests in sharing.items()]


def by_request(rows: list[dict[str, Any]] | None) -> defaultdict[str, Part]:
    parts = defaultdict[str, Part](Part)
    for row in rows or ():
        assumptions = tuple(Assumption(**each) for each in row["assumptions"])
        sites = tuple(row["asked"]), tuple(row["tested_alone"])
        part = Part(assumptions, row["is_all"], *sites, row["is_pooled"])
        parts.update(dict.fromkeys(row["requests"], part))
    return parts


def verdict_of(work: Work, part: Part) -> tuple[Verdict, list[str]]:
    """Never better than the audit of all the data together."""

    def sentences(status: str, opening: str) -> list[str]:
        return [
            f"{opening}: {each.statement[0].lower()}{each.statement[1:]} {each.note}".strip()
            for each in part.assumptions
            if each.status == status
        ]

    doubts = sentences("in-doubt", "An assumption is in doubt")
    if part.is_pooled and not work["exact"]:
        doubts.append(TESTED_TOGETHER)
    shared = work["reasons"] + [MAY_BE_ANOTHERS] * (not part.is_all)
    if work["verdict"] == "failed":
        return "failed", shared + doubts
    if work["verdict"] == "inconclusive":
        return "inconclusive", doubts + shared
    if doubts:
        return "inconclusive", doubts
    return "passed", sentences("untested", "An assumption was not confirmed") + work["reasons"]


def work_for(work: Work, part: Part, classes: Collection[str]) -> Work:
    """`classes` are the names of those that the request is for."""
    verdict, reasons = verdict_of(work, part)
    assumptions = [*work.get("assumptions", ()), *map(asdict, part.assumptions)]
    own = work | {"verdict": verdict, "reasons": reasons, "assumptions": assumptions}
    return own if part.is_all else own | _without_the_others(own, part, classes)


def _without_the_others(work: Work, part: Part, classes: Collection[str]) -> Work:
    def is_its_own(check: dict[str, Any]) -> bool:
        subjects = classes if check["subject_kind"] == "class" else part.tested_alone
        return check["test"] == "probe" or check["subject"] in subjects

    def is_shown(step: dict[str, Any]) -> bool:
        return "client" not in step or step["client"] in part.tested_alone

    checks = list(filter(is_its_own, work["checks"]))
    has_tested_the_start = not part.is_pooled and any(c["subject_kind"] == "start" for c in checks)

    def as_assumed(assumption: dict[str, Any]) -> dict[str, Any]:
        is_claimed = (assumption["name"], assumption["status"]) == (CLEAN_START.name, "tested")
        if is_claimed and not has_tested_the_start:
            return assumption | {"status": "trusted", "note": NOT_TESTED_ALONE}
        return assumption

    def as_skipped(skipped: dict[str, Any]) -> dict[str, Any]:
        if skipped["test"].startswith("membership"):
            return skipped | {"why": f"{skipped['why']} {MAY_BE_OF_ANOTHERS}"}
        return skipped

    by_client = work["accuracy"]["forgotten_by_client"]
    by_client = {site: by_client[site] for site in part.tested_alone if site in by_client}
    is_one_site = len(part.tested_alone) == 1 and not part.is_pooled
    forgotten: Work = next(iter(by_client.values()), {}) if is_one_site else {}
    asked_for = {
        site: {
            op: n for op, n in orders.items() if site in part.asked or op not in ORDERS_ON_THE_DATA
        }
        for site, orders in work["sites"]["asked_for"].items()
    }
    return {
        "checks": checks,
        "assumptions": list(map(as_assumed, work["assumptions"])),
        "accuracy": work["accuracy"] | {"forgotten": forgotten, "forgotten_by_client": by_client},
        "steps": [step if is_shown(step) else {"step": step["step"]} for step in work["steps"]],
        "sites": work["sites"] | {"asked_for": asked_for},
        "not_run": [asdict(NOT_SHOWN)] * part.is_pooled + list(map(as_skipped, work["not_run"])),
    }
