"""What a job really ran. The method that was asked for may have handed over to another."""

from collections.abc import Mapping
from typing import Any

from fedforget_server.erasures.reports.words import sentence_case

STEPS = {
    "conda": "ConDa, an edit of the weights",
    "ascent": "FedCARE, an edit of the weights",
    "lockstep retraining": "fast retraining",
    "head retraining": "retraining of the head, on a frozen backbone",
    "retrain": "full retraining",
    "pipeline": "retraining in the operator's own pipeline",
    "reuse": "no training, only an audit of weights that were already stored",
}


def what_ran(report: Mapping[str, Any]) -> str:
    ran = dict.fromkeys(STEPS[step["step"]] for step in report["steps"] if step["step"] in STEPS)
    if report["method"] == "external":
        return "An audit of a checkpoint made elsewhere"
    words = ", then ".join(ran) or ", ".join(step["step"] for step in report["steps"])
    return sentence_case(words) or str(report["method"])


def is_own_job(report: Mapping[str, Any]) -> bool:
    """False if a later request's job carried it out. An older report names that request."""
    request = report["request"]
    return bool(report.get("own_job", report.get("job_of_request", request) == request))
