"""One self-contained HTML file, drawn from the envelope alone."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from fedforget.evidence import statements
from fedforget.protocol.findings import CLASS_MEASURES
from fedforget_server.erasures.reports import measures, sites, words
from fedforget_server.erasures.reports.steps import is_own_job, what_ran

STYLE = (files(__package__) / "style.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'"

MODELS = {
    "original": "Original",
    "result": "Result",
    "relapsed": "After more training",
    "reference": "Reference",
}
TESTS = {
    "implausible-labels": "Gives labels that the remaining data speaks against",
    "implausible-margins": "Leans toward those labels (AUC)",
    "calibrated-membership": "Knows these records better than unseen ones (AUC)",
    "canaries": "Knows the client's canaries better than decoys (AUC)",
    "loss-attack": "The papers' loss attack (AUC)",
    "loss-by-class": "Has a lower loss on these records than on unseen ones like them (AUC)",
    "over-forgetting": "Over-forgetting: far below 50 would also leak (AUC)",
    "class-recall": "Predicts the class",
    "class-output": "The class's output ranks it first (AUC)",
    "class-features": "Inner features separate the class (AUC)",
    "probe": "Matches the probe's labels",
}
TESTS_WITHOUT_CLASSES = TESTS | {
    "implausible-labels": "Fits records that the remaining data speaks against",
    "implausible-margins": "Leans toward those records (AUC)",
    "probe": "Fits the probe better than half the hold-out",
}

_templates = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    percent=measures.percent,
    count_of=words.count_of,
    sentence_case=words.sentence_case,
    protections=words.protections,
)


def render(envelope: Mapping[str, Any]) -> HTMLResponse:
    statement = statements.read(envelope)
    quality = measures.Quality.of(statement.predicate)
    html = _templates.get_template("report.html").render(
        report=statement.predicate,
        statement=statement,
        what_ran=what_ran(statement.predicate),
        is_own_job=is_own_job(statement.predicate),
        keyid=envelope["signatures"][0]["keyid"],
        models=MODELS,
        tests=TESTS if quality.has_classes else TESTS_WITHOUT_CLASSES,
        quality=quality,
        class_measures=CLASS_MEASURES,
        remote_sites=sites.remote_sites(statement.predicate),
        style=STYLE,
        policy=POLICY,
    )
    return HTMLResponse(
        html, headers={"Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'"}
    )
