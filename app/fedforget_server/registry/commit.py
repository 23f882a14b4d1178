"""Committing a round: fold its deltas into new files, then switch to them in one transaction."""

from contextlib import ExitStack
from dataclasses import dataclass

from sqlalchemy.orm import Session

from fedforget.protocol.api.models import PrivacySign, RoundIn
from fedforget.protocol.spec import listed
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError, InvalidError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace, keep
from fedforget_server.core.storage.joined import Joined
from fedforget_server.core.storage.tensor_files import Arrays, TensorFile, pieces
from fedforget_server.core.storage.weights import WeightsFile, write_as_registered
from fedforget_server.registry import (
    checkpoints,
    clients,
    frozen,
    history,
    provenance,
    staging,
    sums,
)
from fedforget_server.registry.models import get_model
from fedforget_server.registry.staging import Slot
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.rounds import RESULT, ClientSums, Round, Update


@dataclass(frozen=True)
class Ingredients:
    base: Checkpoint
    updates: dict[str, Update]
    result: Update | None
    sums: dict[str, ClientSums]
    totals: Blob | None

    @property
    def version(self) -> object:
        """Changes whenever a fold of these would."""
        files = [*self.updates.values(), *self.sums.values(), self.result]
        examples = [update.examples for update in self.updates.values()]
        return [row and row.blob_key for row in files], examples, self.totals and self.totals.key


@dataclass(frozen=True)
class Folded:
    sums: dict[str, Blob]
    totals: Blob | None
    result: Blob


def commit(backend: Backend, slot: Slot, body: RoundIn, actor: str) -> Round:
    with backend.read() as db:
        if repeated := _repeated(db, slot, body):
            return repeated
        ingredients = _gather(db, slot, body)
    with backend.blobs.workspace(slot.model.name) as space:
        try:
            folded = _fold(space, slot, ingredients)
            whole = frozen.whole(backend.store, slot.model, folded.result)
        except Exception:
            # A twin of this call may have committed first, and swept the files from under us.
            with backend.read() as db:
                if repeated := _repeated(db, slot, body):
                    return repeated
            raise
        with backend.write(slot.model.name) as db:
            if repeated := _repeated(db, slot, body):
                return repeated
            current = _gather(db, slot, body)
            if current.version != ingredients.version:
                raise ConflictError(
                    "round-changed", "The round's files changed during its commit. Commit it again."
                )
            committed = _publish(db, slot, body, current, folded, whole, actor)
    backend.blobs.sweep(model_name=slot.model.name)
    return committed


def _taking_part(updates: dict[str, Update], body: RoundIn) -> dict[str, Update]:
    named = updates.keys() if body.clients is None else set(body.clients)
    return {name: row for name, row in updates.items() if name in named and row.examples > 0}


def _examples(updates: dict[str, Update], body: RoundIn) -> dict[str, float]:
    """Of each client that took part."""
    said = {name: count for name, count in sorted((body.examples or {}).items()) if count > 0}
    return {name: update.examples for name, update in updates.items()} or said


def _privacy_sign(updates: dict[str, Update]) -> PrivacySign | None:
    """Under secure aggregation there is no client's own update, or each is the same sum."""
    if not updates:
        return "no-updates"
    are_identical = len(updates) > 1 and len({update.sha256 for update in updates.values()}) == 1
    return "identical-updates" if are_identical else None


def _repeated(db: Session, slot: Slot, body: RoundIn) -> Round | None:
    known = slot.committed(db)
    if known and (known.clients, known.lr) != (
        list(_examples(_taking_part(slot.updates(db), body), body)),
        body.lr,
    ):
        raise slot.differs()
    return known


def _gather(db: Session, slot: Slot, body: RoundIn) -> Ingredients:
    staged = slot.updates(db)
    if missing := [name for name in body.clients or () if name not in staged]:
        raise InvalidError(
            "missing-update", f"Round {slot.number} has no update from {listed(missing)}."
        )
    updates, result = _taking_part(staged, body), staged.get(RESULT)
    if not updates and result is None:
        raise InvalidError(
            "empty-round", f"Round {slot.number} has no update with any examples, and no result."
        )
    if updates and body.examples:
        raise InvalidError(
            "updates-and-examples", "`examples` is only for a round with no updates."
        )
    base = slot.check_open(db, list(_examples(updates, body)))
    rows = [*updates.values(), *([result] if result else [])]
    if stale := [row.client or "the result" for row in rows if row.base_id != base.id]:
        raise ConflictError(
            "stale-base",
            f"Round {slot.number}: {listed(stale)} started from another checkpoint than {base.id}.",
        )
    stretch = history.get_segment(db, base.stretch_id)
    earlier = history.client_sums(db, base.stretch_id, list(updates))
    return Ingredients(base, updates, result, earlier, stretch.totals if stretch else None)


def _fold(space: Workspace, slot: Slot, ingredients: Ingredients) -> Folded:
    """Memory holds two copies of the model at most, however many clients there are."""
    manifest, updates = slot.model.spec.manifest, ingredients.updates
    all_examples = sum(update.examples for update in updates.values())
    totals = sums.add_stored(space, ingredients.totals, sums.zeros(manifest)) if updates else {}
    result = ingredients.result.blob if ingredients.result else None
    average: Arrays = {}
    if result is None:
        with space.open(checkpoints.file_of(ingredients.base)) as path:
            average = WeightsFile(path, manifest).for_arithmetic()
    new_sums = {}
    with space.staging(len(updates) + bool(totals) + (result is None)) as stage:
        for client, update in updates.items():
            assert update.blob
            with ExitStack() as files:
                delta, row = _opened(files, space, update.blob), ingredients.sums.get(client)
                earlier = _opened(files, space, row.blob) if row else None
                sums.add_file(delta, average, update.examples / all_examples)
                new_sums[client] = stage(sums.fold(delta, earlier, totals, space.new_file()))
        return Folded(
            new_sums,
            stage(tensor_files.write(totals, space.new_file())) if totals else None,
            result
            or stage(write_as_registered(lambda n: pieces(average[n]), manifest, space.new_file())),
        )


def _opened(files: ExitStack, space: Workspace, blob: Blob) -> TensorFile:
    return TensorFile(files.enter_context(space.open(blob)))


def _publish(
    db: Session,
    slot: Slot,
    body: RoundIn,
    ingredients: Ingredients,
    folded: Folded,
    whole: Joined,
    actor: str,
) -> Round:
    model, base, updates = get_model(db, slot.model.name), ingredients.base, ingredients.updates
    examples = _examples(updates, body)
    model.privacy_sign = model.privacy_sign or body.privacy_sign or _privacy_sign(updates)
    result = checkpoints.add(
        db,
        "round",
        folded.result,
        whole,
        provenance.of_a_round(db, base, list(examples)),
        parent_id=base.id,
        forgets=base.forgets,
        stretch_id=_advance_sums(db, base, folded),
    )
    committed = Round(
        **slot.key, base_id=base.id, result_id=result.id, clients=list(examples), lr=body.lr
    )
    db.add(committed)
    db.flush()
    result.last_round, model.head_checkpoint_id = committed.position, result.id

    members = clients.require(db, model.name, list(examples))
    for member in members:
        member.rounds, member.examples = member.rounds + 1, examples[member.name]
        member.trained_first_rows = member.first_rows
    for name, update in slot.updates(db).items():
        update.committed = name in updates or name == RESULT
    if ingredients.result:
        ingredients.result.blob = None  # the checkpoint has it now
    if not model.keep_deltas:
        history.drop_deltas(updates.values())
    staging.abandon_all(db, model.name)
    log.record(
        db,
        actor,
        "round.committed",
        model=model.name,
        clients=[member.pseudonym for member in members],
        number=slot.number,
        base=base.id,
        checkpoint=result.id,
        sha256=result.sha256,
    )
    return committed


def _advance_sums(db: Session, base: Checkpoint, folded: Folded) -> int:
    stretch = history.get_segment(db, base.stretch_id)
    if stretch is None or stretch.sealed:
        stretch = history.fork(db, base.model_name, stretch)
    rows = history.client_sums(db, stretch.id, list(folded.sums))
    replaced = [stretch.totals, *(row.blob for row in rows.values())]
    for client, blob in folded.sums.items():
        row = rows.get(client) or ClientSums(stretch_id=stretch.id, client=client, rounds=0)
        row.blob, row.rounds = keep(db, blob), row.rounds + 1
        db.add(row)
    if folded.totals:
        stretch.totals = keep(db, folded.totals)
        stretch.updates += len(folded.sums)
    history.release(db, replaced)
    return stretch.id
