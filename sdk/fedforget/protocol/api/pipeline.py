"""A retraining in the operator's own pipeline."""

from pydantic import Field

from fedforget.protocol.api.common import In, Out
from fedforget.protocol.api.models import Examples


class RunOut(Out):
    request_id: str
    rounds_due: int = Field(description="As many as were recorded after its start.")
    rounds_done: int
    excluded_clients: list[str]
    finished: bool


class RunRoundIn(In):
    examples: Examples = Field(min_length=1, description="Each client's number of records.")
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="Of the result, as it was uploaded.")
    trust_base: bool = Field(False, description="It follows from the last, though it looks not to.")


class FinishIn(In):
    early: bool = Field(
        False, description="Stop before the rounds that are due. The report says so."
    )
