"""The words on the screen, and the API's refusals put into them."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from fedforget.errors import FedforgetError
from fedforget_server.core.json_check import FAULTS_SHOWN
from fedforget_server.core.problems import RefusalError

# By the API's name for each field. Forms and errors both take their words from here.
LABELS = {
    "model": "Model",
    "granularity": "What is to be forgotten",
    "clients": "Client names",
    "client": "Client name",
    "subjects": "The person's number",
    "ids": "Record ids",
    "id_file": "File of ids",
    "case_file": "File of cases",
    "every": "Run every",
    "urgent": "Urgent: do not wait for the model's schedule",
    "job": "Batch",
    "id_column": "Column with the ids",
    "classes": "Class names",
    "reference": "Your reference",
    "ground": "Legal ground",
    "received_on": "Received on",
    "reason": "Reason",
    "method": "Method",
    "send_to_leaver": "Let a remote client that leaves be sent the new weights",
    "months": "Extend by",
    "override_reason": "Reason to override",
    "set_aside_rounds": "Set aside later rounds",
    "search": "Reference or id",
    "due_from": "Due from",
    "due_by": "Due by",
    "request": "Request",
    "actor": "Who",
    "action": "Event",
    "since": "From",
    "until": "To",
    "role": "Role",
    "label": "Whose it is",
    "models": "Limit to a model",
    "days": "Days until it expires",
}
GROUNDS = {
    "no-longer-necessary": "The data is no longer needed",
    "consent-withdrawn": "Consent was withdrawn",
    "objection": "An objection to the processing",
    "unlawful-processing": "The processing was unlawful",
    "legal-obligation": "A law requires the erasure",
    "child": "The data is a child's",
    "contract-ended": "A contract ended",
    "other": "Another ground",
}
METHODS = {
    "auto": "Automatic",
    "conda": "ConDa",
    "fedcare": "FedCARE",
    "retrain": "Full retraining",
    "pipeline": "Retraining in your own pipeline",
    "external": "A checkpoint made elsewhere",
}
TOPICS = {
    "sites": "Sites",
    "privacy": "Privacy",
    "fixed-tensors": "Fixed tensors",
    "hold-out": "Hold-out",
    "recipe": "Recipe",
    "data-file": "Data file",
}
# Where a refusal speaks to a program or a command line.
PHRASES = {
    "received_on is": "“Received on” is",
    'give an "override_reason"': "fill in “Reason to override”",
    'Promote with "set_aside_rounds"': "Tick “Set aside later rounds”",
    "Retry the request": "Run the request again",
    "retry the request": "run the request again",
    "with --id-column": "under “Column with the ids”",
    "--id-column": "“Column with the ids”",
    'needs the parameter "rounds"': "has no length to go by",
    'the parameter "send_to_leaver" allows it': f"you tick “{LABELS['send_to_leaver']}”",
    "with the parameter send_to_leaver": f"with “{LABELS['send_to_leaver']}” ticked",
    'Use method "pipeline"': f"Choose “{METHODS['pipeline']}”",
    "Either declare it (": "An operator has to either declare it (",
    "Upload their data sets, or start their agents, with `subjects`": "An operator has to upload "
    "their data sets, or start their agents, with each record's person (`subjects`)",
    "Start it with `subjects`, then retry": "Have its agent started with each record's person "
    "(`subjects`), then run the request again",
    "a request for each with `client`": "a request for each, with its “Client name”",
    "unlearn request": "request",
    "The bearer token is missing, unknown,": "This token is unknown,",
    "The body is larger": "The form, with its file, is larger",
    **{f'Method "{method}"': f"The method “{name}”" for method, name in METHODS.items()},
}
FAULTS = {
    "missing": "this is needed",
    "string_too_long": "use at most {max_length:,} characters",
    "too_long": "give at most {max_length:,}; this has {actual_length:,}",
    "string_pattern_mismatch": "this holds a character that is not allowed, or is too long",
    "literal_error": "choose one of the options",
    "greater_than_equal": "this cannot be under {ge}",
    "less_than_equal": "this cannot be over {le}",
    "int_parsing": "give a whole number",
}

Refusal = FedforgetError | ValidationError | RequestValidationError | HTTPException
REFUSALS = (FedforgetError, ValidationError)  # what a form comes back with


def on_screen(message: str) -> str:
    for phrase, words in PHRASES.items():
        message = message.replace(phrase, words)
    return message


def explain(refusal: Refusal) -> tuple[int, str]:
    """The HTTP status, and the message."""
    match refusal:
        case RequestValidationError():  # of a path or a query, which no form's field fills
            return 404, "There is no page at this address."
        case ValidationError():
            # A value that may be of two types has a fault for each, and the first is the text's.
            faults = {fault["loc"][:2]: fault for fault in reversed(refusal.errors())}
            first = list(reversed(faults.values()))[:FAULTS_SHOWN]
            return 422, " ".join(map(_fault, first))
        case HTTPException():
            return refusal.status_code, on_screen(refusal.detail)
        case RefusalError(code="no-weights"):
            return refusal.status, "The model has no weights yet. An operator has to upload them."
        case RefusalError():
            return refusal.status, on_screen(str(refusal))
        case _:
            return 422, on_screen(str(refusal))


def _fault(fault: Mapping[str, Any]) -> str:
    name, *inner = fault["loc"] or ("",)
    line = f", entry {inner[0] + 1}" if inner and isinstance(inner[0], int) else ""
    if fault["type"] in FAULTS:
        why = FAULTS[fault["type"]].format_map(fault.get("ctx", {}))
    elif fault["type"].startswith("date"):
        why = "give a date, such as 2027-01-31"
    else:
        why = fault["msg"].removeprefix("Value error, ")
    return f"{LABELS.get(name, 'The form')}{line}: {why}."
