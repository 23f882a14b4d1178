"""The worker's part of a report: what it did, found and spent. Clients go by their pseudonyms."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch

from fedforget import __version__
from fedforget.ml.federation.context import JobContext
from fedforget.ml.unlearning import Audited
from fedforget.protocol.findings import Cost
from fedforget_server.erasures.assignments import Plan


def describe_work(
    plan: Plan, job: JobContext, audited: Audited, whole: Cost, absent: Iterable[str]
) -> dict[str, Any]:
    pseudonym = {name: client.pseudonym for name, client in plan.clients.items()}
    class_name = {str(index): name for index, name in enumerate(plan.model.classes)}
    names = {"client": pseudonym, "start": pseudonym, "class": class_name}
    found, audit = asdict(audited.findings), audited.audit_cost
    if not plan.model.classes:  # a task of the operator's own may have groups, with no names
        class_name = {label: label for label in found["accuracy"]["test_by_class"]}
    if utility := found["utility"]:
        for loss in utility["class_losses"]:
            loss["label"] = class_name[loss["label"]]
        for listing in ("too_small_to_judge", "without_records"):
            utility[listing] = [class_name[label] for label in utility[listing]]
    for check in found["checks"]:
        if check["test"] != "probe":
            check["subject"] = names[check["subject_kind"]][check["subject"]]
    for table, shown in {
        "test_by_class": class_name,
        "retained_by_client": pseudonym,
        "forgotten_by_client": pseudonym,
    }.items():
        rows = found["accuracy"][table]
        found["accuracy"][table] = {shown[key]: scores for key, scores in rows.items()}
    federation, device = job.federation, job.network.device
    answered = federation.sites.keys() - federation.absent
    unlearning = {
        name: round(value - asdict(audit)[name], 3) for name, value in asdict(whole).items()
    }
    return {
        **found,
        "seed": job.seed,
        "steps": [
            {**step, "client": pseudonym[step["client"]]} if "client" in step else step
            for step in audited.unlearned.steps
        ],
        "sites": {
            "hosted": sorted(pseudonym[name] for name in answered & plan.hosted.keys()),
            "remote_on_their_own_word": sorted(pseudonym[n] for n in answered - plan.hosted.keys()),
            "absent": sorted(pseudonym[name] for name in absent),
            "under_the_floor": sorted(pseudonym[name] for name in federation.under_the_floor),
            "asked_for": {
                pseudonym[n]: dict(sorted(ops.items())) for n, ops in federation.asked.items()
            },
            "allowing": {
                pseudonym[name]: list(census.allows)
                for name, census in federation.census.items()
                if name in federation.remote
            },
        },
        "privacy": asdict(federation.privacy) if federation.privacy else None,
        "task": job.network.spec.task,
        "cost": {"unlearning": unlearning, "audit": asdict(audit)},
        "versions": {
            "fedforget": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        },
    }
