"""Unlearn requests, their jobs, and the steps that finish an erasure."""

from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, TypeAdapter, ValidationInfo, field_validator, model_validator

from fedforget.protocol.api.common import Id, In, ModelName, Name, Out, Problem, Reference, Text
from fedforget.protocol.findings import Verdict
from fedforget.protocol.parameters import PARAMETERS, Method, Parameters

MOST_IDS, MOST_SUBJECTS, MOST_FILED_AT_ONCE = 250_000, 10_000, 1000

State = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
FINISHED: tuple[State, ...] = ("succeeded", "failed", "cancelled")
Granularity = Literal["client", "instance", "class"]
Ground = Literal[
    "no-longer-necessary",
    "consent-withdrawn",
    "objection",
    "unlawful-processing",
    "legal-obligation",
    "child",
    "contract-ended",
    "other",
]
RecordId = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]
Day = Annotated[date, Field(ge=date(2000, 1, 1))]

SCOPE_FIELDS: dict[Granularity, list[set[str]]] = {
    "client": [{"clients"}],
    "instance": [{"client", "ids"}, {"subjects"}, {"client", "subjects"}],
    "class": [{"classes"}],
}
PARAMETER_ADAPTERS: dict[Method, TypeAdapter[Parameters]] = {
    method: TypeAdapter(kind) for method, kind in PARAMETERS.items()
}


class UnlearnRequestIn(In):
    model: ModelName
    granularity: Granularity
    clients: list[Name] | None = Field(None, min_length=1, max_length=10_000)
    client: Name | None = None
    ids: list[RecordId | StrictInt] | None = Field(None, min_length=1, max_length=MOST_IDS)
    subjects: list[RecordId | StrictInt] | None = Field(
        None,
        min_length=1,
        max_length=MOST_SUBJECTS,
        description="People: at `client`, or anywhere.",
    )
    classes: list[Name | StrictInt] | None = Field(
        None, min_length=1, max_length=10_000, description="Names or indices."
    )
    method: Method = "auto"
    parameters: Parameters | None = Field(None, validate_default=True)
    reason: Text | None = None
    reference: Reference | None = Field(
        None, description="Your case number. Reports show it, and it outlives the purge."
    )
    ground: Ground | None = Field(None, description="GDPR Art. 17(1), or another ground.")
    received_on: Day | None = Field(None, description="Default: today (UTC).")
    hold_training: bool = Field(False, description="Refuse rounds until promoted or cancelled.")
    promote_on_pass: bool = False
    set_aside_rounds: bool = Field(
        False, description="Let `promote_on_pass` set aside rounds recorded since the job began."
    )
    urgent: bool = Field(False, description="Do not wait for the model's schedule.")
    dry_run: bool = Field(False, description="Answer with a preflight, and store nothing.")

    @field_validator("parameters", mode="before")
    @classmethod
    def _typed_by_method(cls, value: Any, info: ValidationInfo) -> Parameters | None:
        if "method" not in info.data:
            return None
        return PARAMETER_ADAPTERS[info.data["method"]].validate_python(value or {})

    @model_validator(mode="after")
    def _scope_fits_granularity(self) -> Self:
        fields = ("clients", "client", "ids", "subjects", "classes")
        given, forms = (
            {name for name in fields if getattr(self, name)},
            SCOPE_FIELDS[self.granularity],
        )
        if given not in forms:
            wanted = ", or ".join(" and ".join(sorted(form)) for form in forms)
            raise ValueError(
                f'granularity "{self.granularity}" takes {wanted}, '
                f"but got {' and '.join(sorted(given)) or 'nothing to forget'}"
            )
        return self


class ManyIn(In):
    requests: list[UnlearnRequestIn] = Field(min_length=1, max_length=MOST_FILED_AT_ONCE)


class RequestFilters(In):
    model: ModelName | None = None
    state: State | None = None
    reference: Reference | None = None
    search: Reference | None = None
    job: Id | None = None
    due_from: date | None = None
    due_by: date | None = None
    overdue: bool = False


class Match(Out):
    client: str
    records: int | None = Field(description="Of the people named. Null: it has not said.")


class Progress(Out):
    state: State = Field(description="Whether the job ran. It says nothing of forgetting.")
    progress: float = Field(ge=0, le=1)
    stage: str | None
    waiting_for: list[str] = Field(description="Remote sites that have work to hand in.")
    verdict: Verdict | None = Field(description="What the evidence shows.")
    summary: str | None = Field(description="The verdict's reasons, in words.")
    error: str | None
    checkpoint_id: str | None
    batch_size: int = Field(description="How many requests the job carries.")
    starts_at: datetime | None = Field(description="While it waits for the model's schedule.")


class JobOut(Progress):
    """Each request has a verdict of its own. A job's is the best of them."""

    id: str
    request_id: str | None = Field(description="The first of its batch. Null for a model's check.")
    tries: int
    input_checkpoint_id: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class UnlearnRequestOut(Progress):
    id: str
    job_id: str
    model: str
    granularity: Granularity
    clients: list[str] | None
    client: str | None
    id_count: int | None
    subject_count: int | None
    matches: list[Match] | None = Field(description="For people: each site that has any, or may.")
    classes: list[str] | None
    method: Method
    parameters: dict[str, Any]
    reason: str | None
    reference: str | None
    ground: Ground | None
    received_on: date
    due_on: date
    extension_reason: str | None
    legal_hold: bool
    hold_training: bool
    created_at: datetime
    promoted_at: datetime | None
    purged_at: datetime | None
    relearned_at: datetime | None = Field(
        description="Since when the hold-out or a probe shows the data in the head again."
    )


class FilingOut(Out):
    request: UnlearnRequestOut | None
    is_new: bool = Field(description="False if it was refused, or had been filed before.")
    refusal: Problem | None


class ManyOut(Out):
    items: list[FilingOut] = Field(description="One for each request, in their order.")


class MethodOption(Out):
    method: Method
    available: bool
    missing: list[str]
    rounds_of_compute: float | None = Field(description="Rough cost, in training rounds.")
    seconds: float | None = Field(description="Rough time, with the audit.")


class Preflight(Out):
    methods: list[MethodOption]
    audit_missing: list[str] = Field(description="What keeps the verdict from being conclusive.")
    is_measured: bool = Field(description="False: no worker has timed the model yet.")
    matches: list[Match] | None = Field(
        None, description="For people: at each site that was asked."
    )


class ActionIn(In):
    dry_run: bool = False


class PromoteIn(ActionIn):
    override_reason: Text | None = Field(None, description="Needed unless the verdict is passed.")
    set_aside_rounds: bool = Field(False, description="Needed if training has gone on meanwhile.")


class Promotion(Out):
    dry_run: bool
    checkpoint_id: str
    requests: list[str] = Field(description="All the requests that this carries out.")
    rounds_set_aside: int


class StoredItems(Out):
    kind: str
    count: int
    bytes: int


class Remainder(Out):
    what: str
    why: str
    checkpoints: list[str] = Field([], description="Those that are meant, if any are.")


class Recipient(Out):
    actor: str
    checkpoint_id: str
    last_at: datetime


class Purge(Out):
    dry_run: bool
    destroyed: list[StoredItems] = Field(description="For this request's data.")
    batch_size: int = Field(1, description="How many requests are purged in this step.")
    destroyed_in_all: list[StoredItems] = Field([], description="For all of those requests.")
    remains: list[Remainder]
    recipients: list[Recipient] = Field(description="Who downloaded an affected checkpoint.")

    @model_validator(mode="after")
    def _is_all_if_it_is_alone(self) -> Self:
        self.destroyed_in_all = self.destroyed_in_all or self.destroyed
        return self


class ExtensionIn(In):
    months: Literal[1, 2] = Field(description="In all, beyond the first month.")
    reason: Text


class LegalHoldIn(In):
    held: bool
    reason: Text


class ScopeOpening(Out):
    """The SHA-256 of this, in RFC 8785 form, is the commitment in the report."""

    salt: str
    value: dict[str, Any]
