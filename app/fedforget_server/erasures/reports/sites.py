"""What a job asked of each site, in the words of the log that the site's own agent keeps."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fedforget_server.erasures.reports.steps import is_own_job

ORDERS = {
    "bind": "keyed hashes of the ids and values of the records that a request names",
    "find": "how many records match some keyed hashes",
    "count": "counts of records, and rough counts by class",
    "measure-inputs": "the mean and deviation of each input channel",
    "train": "weights after one ordinary round",
    "local-steps": "weights after some steps of training",
    "train-head": "the last layer's weights after one round",
    "gradient": "a gradient",
    "ascend": "weights after some steps of ascent on the records to forget",
    "score-retained": "scores over groups of the records that stay",
    "score-forgotten": "scores over groups of the records to forget",
    "replay": "scores of how a recorded round compares with its replays",
}


@dataclass(frozen=True)
class RemoteSite:
    pseudonym: str
    asked_for: Counter[str]  # how often, by the order's words
    notes: list[str]


def remote_sites(report: Mapping[str, Any]) -> list[RemoteSite]:
    """There are none in a report from before sites had policies, which does not say."""
    sites = report["sites"]
    asked = sites.get("asked_for", {})
    return [
        RemoteSite(
            name,
            Counter({ORDERS.get(op, op): times for op, times in asked[name].items()}),
            list(_notes(report, name)),
        )
        for name in sorted(asked.keys() - set(sites["hosted"]))
    ]


def _notes(report: Mapping[str, Any], name: str) -> Iterator[str]:
    sites, scope = report["sites"], report["scope"]
    if name in sites["absent"]:
        yield "It was absent: it took no part in the training, or stopped answering."
    if name not in sites["allowing"]:
        return
    allows = " and ".join(sites["allowing"][name])
    yield f"Its policy also allows {allows}." if allows else "It keeps the default policy."
    if name in sites["under_the_floor"]:
        yield "It has so few records that it trains only in ordinary rounds."
    if scope["granularity"] == "client" and name in scope["clients"]:
        if not report["parameters"].get("send_to_leaver"):
            yield "It is leaving, and was sent no new weights."
        elif is_own_job(report):  # the parameter covers only the clients of the job's own batch
            yield "It is leaving, and the request allowed it to be sent new weights."
