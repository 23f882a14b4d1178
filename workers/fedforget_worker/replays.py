"""Having sites replay recorded rounds, and what their findings mean together."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace

from fedforget.ml.federation.rounds import Federation
from fedforget.protocol import assumptions, orders
from fedforget.protocol.findings import Assumption
from fedforget.protocol.orders import FEWEST_SCORED, Replayed, ReplayFinding
from fedforget.protocol.spec import listed
from fedforget_server.erasures.assignments import LeasedJob, RecordedUpdate
from fedforget_worker.files import Files

MOST_CHANGE = 0.05  # in a site's records since the round: past this, no replay could match
TELLING_SIZE = 50  # records: a job replays at the smallest site with this many
LIKELIEST_FIRST: tuple[ReplayFinding, ...] = ("frozen", "noise", "class-weights", "differs", "rate")
CAUSES: dict[ReplayFinding, str] = {
    "frozen": (
        "The recorded updates leave {idle} unchanged: a frozen layer that was not declared. "
        "Have the model's factory set requires_grad=False on it."
    ),
    "noise": (
        "The recorded updates hold added noise, as under differential privacy. Declare that, so "
        "that your own pipeline retrains; or declare that there is no privacy."
    ),
    "class-weights": (
        "The recorded updates look trained with class weights that were not declared. "
        "Declare them as the recipe's class_weights."
    ),
    "rate": (
        "The recorded updates look trained at about {length:.2g} times the learning rate. "
        "Record each round with its lr."
    ),
    "differs": (
        "The recorded updates are not what the registered recipe makes of the sites' records. "
        "Look for another loss, optimiser, batch size, number of epochs or augmentation."
    ),
}


@dataclass(frozen=True)
class Replays:
    job: LeasedJob
    files: Files
    federation: Federation

    def _version(self, client: str) -> list[object]:
        census = self.federation.census[client]
        return [census.first_rows, census.records, repr(self.job.model.spec.training)]

    def known(self) -> dict[str, Replayed]:
        """Earlier findings, at the sites whose records are still the same."""
        clients = self.job.plan.clients
        return {
            name: Replayed(**stored["found"])
            for name in self.federation.retained_sizes
            if (stored := clients[name].replayed) and stored["version"] == self._version(name)
        }

    def run(self, clients: Collection[str], *, in_full: bool) -> dict[str, Replayed]:
        """`in_full` is an early and a late round, with a diagnosis. A site's worse one counts."""
        found: dict[str, Replayed] = {}
        for client in clients:
            chosen = (self.job.recorded_update(client, latest=late) for late in {False, in_full})
            updates = {update.round.position: update for update in chosen if update}
            told = (self._replay(client, update, in_full) for update in updates.values())
            if answers := [each for each in told if each]:
                found[client] = worst_of(answers)
        if found:
            self.job.note_replays(
                {
                    n: {"version": self._version(n), "found": asdict(each)}
                    for n, each in found.items()
                }
            )
        return found

    def _replay(self, client: str, update: RecordedUpdate, diagnose: bool) -> Replayed | None:
        federation, census = self.federation, self.federation.census[client]
        spec, examples = federation.network.spec, update.examples
        was_whole = examples <= 1  # which is only an equal weight
        trained_on = census.records if was_whole else examples
        has_personal_parameters = any(
            (s.role, s.kind) == ("personal", "parameter") for s in spec.manifest
        )
        if has_personal_parameters or abs(census.retained - trained_on) > MOST_CHANGE * trained_on:
            return None
        order = orders.Replay(
            exclude=federation.exclude.at(client), seed=0, lr=update.round.lr, diagnose=diagnose
        )
        inputs = {
            "model": self.files.weights(update.base),
            "update": self.files.weights(update.delta),
        }
        reply = dict(federation.ask([client], lambda _: order, inputs)).get(client)
        return reply.summary.replayed if reply else None


def _likelihood(replayed: Replayed) -> int:
    return (*LIKELIEST_FIRST, "matches").index(replayed.finding)


def worst_of(answers: Collection[Replayed]) -> Replayed:
    return min(answers, key=_likelihood)


def on_other_files(found: Mapping[str, Replayed]) -> list[str]:
    """A recipe is the same everywhere, so where most sites confirm it, the others' files differ."""
    odd = [
        name for name, each in found.items() if each.finding in {"differs", "class-weights", "rate"}
    ]
    confirming = sum(each.finding == "matches" for each in found.values())
    return sorted(odd) if confirming >= len(odd) else []


def recipe_fault(found: Mapping[str, Replayed]) -> Replayed | None:
    others = on_other_files(found)
    faults = [e for name, e in found.items() if e.finding != "matches" and name not in others]
    return min(faults, key=_likelihood, default=None)


def cause_of(fault: Replayed) -> str:
    return CAUSES[fault.finding].format(idle=listed(fault.idle), length=fault.length)


def assumptions_from(replays: Replays) -> list[Assumption]:
    """A job's cheap part: one round at one site, and at remote sites whose records are named."""
    federation, plan, found = replays.federation, replays.job.plan, replays.known()
    sizes = {n: size for n, size in federation.retained_sizes.items() if size >= FEWEST_SCORED}
    named = {name for name in plan.forget.records if name in federation.remote and name in sizes}
    found |= replays.run(sorted(named - found.keys()), in_full=False)
    if not any(each.finding == "matches" for each in found.values()) and found.keys() <= named:
        others = sorted(
            sizes.keys() - named, key=lambda name: (sizes[name] < TELLING_SIZE, sizes[name], name)
        )
        found |= replays.run(others[:1], in_full=False)
    assumed = [_of_the_recipe(found, has_said=plan.model.privacy is not None)]
    if doubted := sorted(named.intersection(on_other_files(found))):
        names = listed([plan.clients[name].pseudonym for name in doubted])
        note = (
            f"The records at site {names} do not give the update that it recorded. Start it on the "
            "right file; or, if this is the right one, run `fedforget check`. Then retry."
        )
        assumed.append(replace(assumptions.OWN_DATA, status="in-doubt", note=note))
    return assumed


def _of_the_recipe(found: Mapping[str, Replayed], *, has_said: bool) -> Assumption:
    if not found:
        return replace(assumptions.RECIPE, note="Not confirmed: there was no round to replay.")
    if (fault := recipe_fault(found)) is None:
        return replace(assumptions.RECIPE, status="tested", note="Confirmed, by replaying a round.")
    # Other faults cost quality, which is measured. Retraining without the noise would leak.
    is_a_leak = fault.finding == "noise" and not has_said
    note = f"{cause_of(fault)} `fedforget check` says more."
    return replace(assumptions.RECIPE, status="in-doubt" if is_a_leak else "untested", note=note)
