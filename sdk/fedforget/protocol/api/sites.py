"""What passes between the coordinator and a site's agent."""

import json

from pydantic import Field

from fedforget.protocol.api.common import In, Out, Text
from fedforget.protocol.orders import Order, Summary
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import ModelSpec, Training

# An input named "marks-of-exclude" holds more marks of the order's `exclude`, as the bytes of a
# tensor "marks". A long list then travels once, and not with each order.
MARKS_OF = "marks-of-"


def pack_marks(marks: frozenset[str]) -> bytearray:
    return bytearray(json.dumps(sorted(marks)).encode())


def unpack_marks(packed: bytes) -> frozenset[str]:
    return frozenset(json.loads(packed))


class Enrolment(Out):
    model: str
    client: str
    spec: ModelSpec
    id_key: str = Field(description="The HMAC key under which record ids are named.")
    exclusions: Selection = Field(description="What this site must keep out of training.")
    exclusions_digest: str
    has_open_job: bool


class AcknowledgementIn(In):
    exclusions_digest: str = Field(pattern="^[0-9a-f]{64}$")
    retained: int | None = Field(None, ge=0, description="The records that it now trains on.")


class SiteDataIn(In):
    records: int = Field(ge=1)
    first_rows: str | None = Field(pattern="^[0-9a-f]{32}$", description="One keyed hash of them.")


class Work(Out):
    id: str
    job_id: str | None = Field(description="Null for a preflight's question.")
    order: Order = Field(discriminator="op")
    recipe: Training = Field(description="As it is registered now.")
    inputs: dict[str, str] = Field(
        description="The SHA-256 of each file of tensors, by name. One named `marks-of-FIELD` has "
        "a tensor `marks`, whose bytes are a JSON list of more marks for that field of the order."
    )


class ReplyIn(In):
    summary: Summary | None = None
    error: Text | None = None
    may_pass: bool = Field(False, description="After this error, the order is worth repeating.")
