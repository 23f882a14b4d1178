"""A federation is trained and recorded; then a client, some records and a class are forgotten."""

import time
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from safetensors.torch import load_file

from fedforget.cli.output import print_json
from fedforget.client.model import Model
from fedforget.client.service import Service
from fedforget.errors import FedforgetError
from fedforget.evidence import verification
from fedforget.ml import datasets, simulation
from fedforget.ml.measures import statistics
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import Training
from fedforget_commands.demo.server import temporary_service

SEED = 0
CLIENTS, CONCENTRATION, POISONED_SHARE = 6, 0.5, 0.3
SMALL_DATA = 5000
FEWEST_RECORDS = 2 * CLIENTS * simulation.FEWEST_RECORDS
ROUNDS = 20

notes = Console(stderr=True, highlight=False, markup=False)


@dataclass(frozen=True)
class Row:
    model: str
    test_accuracy: float
    forgotten_accuracy: float
    backdoor_success: float | None  # only where the request is about it
    seconds: float
    verdict: str | None = None


@dataclass(frozen=True)
class Act:
    name: str
    title: str
    scope: dict[str, Any]
    methods: list[str]
    forgotten: Records


class Demo:
    def __init__(self, data: datasets.Dataset, service: Service, out: Path) -> None:
        self.data, self.service, self.out = data, service, out
        is_small, is_image = len(data.train) < SMALL_DATA, data.train[:1].inputs.ndim == 4
        training = Training(
            lr=0.03 if is_small else 0.02, momentum=0.9, batch_size=16 if is_small else 64
        )
        self.network = Network(
            simulation.spec_for("cnn" if is_image else "mlp", data.train, training)
        )
        self.clients = simulation.split_by_dirichlet(data.train, CLIENTS, CONCENTRATION, SEED)
        self.poisoner = sorted(self.clients, key=lambda name: len(self.clients[name]))[-3]
        held = self.clients[self.poisoner].labels.bincount(minlength=len(data.classes))
        self.backdoor = simulation.Backdoor(int(held.argmin()))
        self.clients[self.poisoner], self.poisoned = self.backdoor.plant(
            self.clients[self.poisoner], POISONED_SHARE, SEED
        )

    def train_and_record(self) -> Model:
        spec, start = self.network.spec, self.network.fresh_weights(SEED)
        model = self.service.register_model(
            "demo",
            self.network.load(start),
            architecture=spec.architecture,
            input_shape=spec.input_shape,
            classes=self.data.classes,
            training=asdict(spec.training),
        )
        rounds = simulation.train_federation(self.network, start, self.clients, ROUNDS, SEED)
        shown = track(rounds, "Training", ROUNDS, console=notes, disable=not notes.is_terminal)
        began = time.perf_counter()
        for number, (updates, self.original) in enumerate(shown, 1):
            model.record_round(number, updates, result=self.original)
        self.training_seconds = time.perf_counter() - began
        for name, records in self.clients.items():
            model.upload_dataset(name, records.inputs, records.labels)
        model.upload_holdout(self.data.test.inputs, self.data.test.labels)
        return model

    def acts(self) -> Iterator[Act]:
        who, theirs, test = self.poisoner, self.clients[self.poisoner], self.data.test
        title = f"Forget client {who}, which planted a backdoor"
        yield Act("client", title, {"clients": [who]}, ["conda", "auto"], theirs)
        title = f"Forget only its {len(self.poisoned)} poisoned records"
        scope = {"client": who, "ids": self.poisoned}
        yield Act("instance", title, scope, ["fedcare"], theirs[torch.tensor(self.poisoned)])
        if len(self.data.classes) > 2:
            label = (self.backdoor.label + 1) % len(self.data.classes)
            title = f'Forget the class "{self.data.classes[label]}"'
            yield Act("class", title, {"classes": [label]}, ["fedcare"], test[test.labels == label])

    def play(self, model: Model, act: Act) -> list[Row]:
        rows = [self._row("original", self.original, act, self.training_seconds)]
        for method in [*act.methods, "retrain"]:
            notes.print(f"{act.title}: {method}")
            request = model.forget(**act.scope, method=method).wait()
            stem = f"{act.name}-{method}"
            checkpoint = request.download(self.out / f"{stem}.safetensors")
            report = request.download_report(self.out / f"{stem}.report.json")
            request.download_report(self.out / f"{stem}.report.html")
            verification.verify_file(report, self.out / "key.pem", checkpoint=checkpoint)
            seconds = request.report()["cost"]["unlearning"]["seconds"]
            name = "retrained" if method == "retrain" else method
            rows.append(self._row(name, load_file(checkpoint), act, seconds, request.verdict))
            request.cancel()  # withdrawn, so that the next one starts from the same model
        return rows

    def _row(
        self, name: str, weights: Weights, act: Act, seconds: float, verdict: str | None = None
    ) -> Row:
        def accuracy(records: Records) -> float:
            right = statistics.is_right(self.network.logits(weights, records), records.labels)
            return round(100 * float(right.float().mean()), 1)

        test, probe = self.data.test, self.backdoor.probe(self.data.test)
        backdoor = None if act.name == "class" else accuracy(probe)
        return Row(name, accuracy(test), accuracy(act.forgotten), backdoor, seconds, verdict)


def run(dataset: str, data_dir: Path, out: Path, as_json: bool) -> None:
    data = datasets.load(dataset, data_dir)
    if len(data.train) < FEWEST_RECORDS or len(data.classes) < 2:
        raise FedforgetError(
            f"The demo needs two classes and {FEWEST_RECORDS} records to train on."
        )
    out.mkdir(parents=True, exist_ok=True)
    if len(data.train) < SMALL_DATA:
        torch.set_num_threads(1)  # batches this small only keep more threads waiting
    with temporary_service(torch.get_num_threads()) as service:
        demo = Demo(data, service, out)
        notes.print(
            f"Training {CLIENTS} clients on {dataset} for {ROUNDS} rounds, recorded over HTTP"
        )
        model = demo.train_and_record()
        (out / "key.pem").write_text(service.signing_keys())
        played = [(act, demo.play(model, act)) for act in demo.acts()]
        service.export_log(out / "audit-log.jsonl")
    if as_json:
        print_json({act.name: list(map(asdict, rows)) for act, rows in played})
        return
    console = Console(highlight=False, markup=False)
    for act, rows in played:
        console.print(_table(act.title, rows))
    console.print(
        f"Checkpoints, reports and the log are in {out}. Open {out}/client-auto.report.html,\n"
        "or check its signed form offline:\n"
        f"  fedforget verify {out}/client-auto.report.json --key {out}/key.pem "
        f"--checkpoint {out}/client-auto.safetensors",
        soft_wrap=True,
    )


def _table(title: str, rows: list[Row]) -> Table:
    table = Table("", title=title, title_justify="left")
    for heading in ("Test %", "Forgotten %", "Backdoor %", "Seconds"):
        table.add_column(heading, justify="right")
    table.add_column("Verdict")
    for row in rows:
        name, *figures, verdict = astuple(row)
        table.add_row(
            name, *("" if figure is None else f"{figure:.1f}" for figure in figures), verdict
        )
    return table
