"""A model's checkpoints, each with its place in the model as it is now."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.models import CheckpointKind, ModelOut
from fedforget.protocol.findings import Verdict
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.rounds import Round


@dataclass
class Node:
    """A checkpoint; or, for rounds that follow one another, the last of them."""

    id: str
    kind: CheckpointKind
    created_at: datetime
    place: str
    is_purged: bool
    rounds: int = 1
    request_id: str | None = None
    batch: str | None = None  # its job, if that carried several requests
    verdict: Verdict | None = None


def nodes_of(db: Session, model: ModelOut) -> list[Node]:
    """Newest first."""
    of_model = {"model_name": model.name}
    columns = [
        getattr(Checkpoint, n) for n in ("id", "kind", "parent_id", "blob_key", "created_at")
    ]
    checkpoints = db.execute(
        select(*columns).filter_by(**of_model).order_by(Checkpoint.position)
    ).all()
    results = select(
        Job.checkpoint_id, Job.request_id, Job.verdict, Job.id, Job.batch_size
    ).filter_by(**of_model)
    jobs = {job.checkpoint_id: job for job in db.execute(results)}
    set_aside = set(db.scalars(select(Round.result_id).filter_by(**of_model, set_aside=True)))
    parents = {checkpoint.id: checkpoint.parent_id for checkpoint in checkpoints}
    before_the_head, step = set(), model.head_checkpoint_id
    while step := parents.get(step):
        before_the_head.add(step)

    nodes: list[Node] = []
    for checkpoint in checkpoints:
        if checkpoint.id == model.head_checkpoint_id:
            place = "The head"
        elif checkpoint.id in set_aside:
            place = "Set aside"
        else:
            place = "Before the head" if checkpoint.id in before_the_head else "Not in the model"
        node = Node(
            checkpoint.id, checkpoint.kind, checkpoint.created_at, place, not checkpoint.blob_key
        )
        if job := jobs.get(node.id):
            node.request_id, node.verdict = job.request_id, job.verdict
            node.batch = job.id if job.batch_size > 1 else None
        if nodes and nodes[-1].id == checkpoint.parent_id and _is_same_run(nodes[-1], node):
            node.rounds += nodes.pop().rounds
        nodes.append(node)
    return nodes[::-1]


def _is_same_run(earlier: Node, later: Node) -> bool:
    is_alike = (earlier.place, earlier.is_purged) == (later.place, later.is_purged)
    return is_alike and earlier.kind == later.kind == "round"
