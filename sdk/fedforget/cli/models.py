"""Looking at models, and managing them."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedforget import connect
from fedforget.cli.output import AsJson, named_values, print_json, show, show_all
from fedforget.errors import FedforgetError
from fedforget.protocol.intervals import in_words
lazy from fedforget import importing
lazy from fedforget.client.tensors import module_with, read_records

commands = typer.Typer()


@commands.command()
def models(name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """List models, or show one."""
    if name:
        show(connect().model(name).info, as_json, hide=("spec",))
    else:
        show_all(connect().models(), as_json, "name head_checkpoint_id created_at")


@commands.command()
def clients(model: str, as_json: AsJson = False) -> None:
    """List a model's clients, with their pseudonyms."""
    columns = "name pseudonym rounds examples site forgotten exclusions_acknowledged"
    show_all(connect().model(model).clients(), as_json, columns)


@commands.command()
def checkpoints(model: str, as_json: AsJson = False) -> None:
    """List a model's checkpoints."""
    show_all(connect().model(model).checkpoints(), as_json, "id kind parent_id purged created_at")


@commands.command()
def download_head(model: str, out: Path) -> None:
    """Save the weights that training goes on from."""
    connect().model(model).download_head(out)


@commands.command()
def upload_checkpoint(model: str, file: Path, as_json: AsJson = False) -> None:
    """Store weights made elsewhere, to audit with --method external."""
    show(connect().model(model).upload_checkpoint(file), as_json)


@commands.command()
def readmit(model: str, client: str, reason: Annotated[str, typer.Option()]) -> None:
    """Let a forgotten client train again."""
    connect().model(model).readmit(client, reason)


@commands.command()
def declare(
    model: str,
    clean_start: Annotated[
        bool | None,
        typer.Option(
            "--clean-start/--no-clean-start", help="Whether its first weights saw no client."
        ),
    ] = None,
    data_free: Annotated[
        list[str] | None,
        typer.Option(help="Fixed tensors, such as 'positions.*'. Replaces the list."),
    ] = None,
    privacy: Annotated[
        list[str] | None,
        typer.Option(help="secure-aggregation, differential-privacy or none. Repeat it for both."),
    ] = None,
    training: Annotated[
        list[str] | None, typer.Option(help="Such as class_weights=[1,20].")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what owes nothing to any client's data, how training is private, or its recipe."""
    handle = connect().model(model)
    handle.declare(
        clean_start=clean_start,
        data_free=data_free,
        privacy=_privacy(privacy),
        training=named_values(training),
    )
    show(handle.info, as_json, hide=("spec",))


def _privacy(words: list[str] | None) -> dict[str, bool] | None:
    if not words:
        return None
    if words != ["none"] and not set(words) <= {"secure-aggregation", "differential-privacy"}:
        raise FedforgetError(
            "--privacy takes secure-aggregation, differential-privacy, or none alone."
        )
    return {word.replace("-", "_"): True for word in words if word != "none"}


@commands.command()
def check(
    model: str,
    site_deadline: Annotated[float, typer.Option(help="Seconds to wait for a silent site.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Find out whether the model is ready for an erasure. Exits 1 if it is not."""
    found = connect().model(model).check(site_deadline=site_deadline)
    if as_json:
        print_json(found)
    elif found.error:
        raise FedforgetError(f"The check failed: {found.error}")
    else:
        show_all(found.findings, False, "status topic clients detail")
        print()
        show_all(
            (o for o in found.methods if o.available), False, "method rounds_of_compute seconds"
        )
        print("\nReady for an erasure." if found.ready else "\nNot ready for an erasure.")
    raise typer.Exit(0 if found.ready else 1)


@commands.command()
def retention(
    model: str, keep_deltas: Annotated[bool, typer.Option("--keep-deltas/--drop-deltas")]
) -> None:
    """Keep raw deltas, or drop each once it is folded."""
    connect().model(model).set_retention(keep_deltas=keep_deltas)


@commands.command()
def schedule(
    model: str,
    every: Annotated[str | None, typer.Option(help="Such as 7d or 12h.")] = None,
    off: Annotated[bool, typer.Option("--off", help="Run requests as they come.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let requests gather, and run them together. With no option, show the schedule."""
    if every is not None and off:
        raise FedforgetError("Give --every or --off, not both.")
    handle = connect().model(model)
    found = handle.info.schedule if every is None and not off else handle.schedule(every)
    if as_json:
        print_json(found)
    elif found:
        next_run = f"{found.next_run_at:%Y-%m-%d %H:%M} UTC"
        show(
            {
                "every": in_words(found.every_seconds),
                "next run": next_run,
                "waiting": found.waiting,
            },
            False,
        )
    else:
        print("No schedule: requests run as soon as they are filed.")


@commands.command()
def register(
    name: str,
    weights: Annotated[
        Path, typer.Argument(help="The checkpoint that the first round began from.")
    ],
    architecture: Annotated[str, typer.Option(help="A built-in name, or module:factory.")],
    input_shape: Annotated[str, typer.Option(help="Of one record, such as 1,28,28.")],
    classes: Annotated[str, typer.Option(help="Their number, or their names with commas.")] = "",
    task: Annotated[str, typer.Option(help="Such as binary, or module:Class.")] = "multiclass",
    personal: Annotated[list[str] | None, typer.Option(help="Tensors that stay at sites.")] = None,
    privacy: Annotated[list[str] | None, typer.Option(help="As for `declare`.")] = None,
    training: Annotated[list[str] | None, typer.Option(help="Such as lr=0.03.")] = None,
    clean_start: Annotated[bool, typer.Option("--clean-start", help="It saw no client.")] = False,
    as_json: AsJson = False,
) -> None:
    """Register a model from a checkpoint file."""

    sizes = re.split(r"[,x ]+", input_shape.strip("()[] "))
    if not all(map(str.isdecimal, sizes)):
        raise FedforgetError(f'--input-shape takes numbers such as 1,28,28, not "{input_shape}".')
    shape = tuple(map(int, sizes))
    names = list(map(str, range(int(classes)))) if classes.isdecimal() else classes.split(",")
    outputs = 1 if task == "binary" else len(names)
    if not classes and task == "multiclass" and ":" not in architecture:
        raise FedforgetError("A built-in architecture needs --classes.")
    sys.path.insert(0, "")
    model = connect().register_model(
        name,
        module_with(weights, architecture, shape, outputs),
        architecture=architecture,
        input_shape=shape,
        classes=[label.strip() for label in names] if classes else None,
        task=task,
        personal=personal or (),
        privacy=_privacy(privacy),
        training=named_values(training),
        clean_start=clean_start,
    )
    show(model.info, as_json, hide=("spec",))


@commands.command("import")
def import_rounds(
    model: str,
    folder: Annotated[Path, typer.Argument(help="A folder a round, a file a client.")],
    deltas: Annotated[bool, typer.Option("--deltas", help="Clients' files are changes.")] = False,
    equal_weights: Annotated[
        bool, typer.Option("--equal-weights", help="If there is no examples.json.")
    ] = False,
    run: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Record past rounds. If it is interrupted, run it again."""

    handle = connect().model(model)
    added = importing.import_rounds(
        handle, folder, deltas=deltas, equal_weights=equal_weights, run=run
    )
    show({"imported": added, "head": handle.head}, as_json)


@commands.command()
def upload_data(
    model: str,
    file: Annotated[Path, typer.Argument(help="safetensors of `inputs` and `labels`.")],
    client: Annotated[str | None, typer.Option(help="As this client's data set.")] = None,
    probe: Annotated[str | None, typer.Option(help="As a probe of this name.")] = None,
    holdout: Annotated[bool, typer.Option("--holdout")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload a hosted site's records, the hold-out, or a probe."""

    if sum(map(bool, (client, probe, holdout))) != 1:
        raise FedforgetError("Give one of --client, --probe and --holdout.")
    handle, (inputs, labels, ids, subjects) = connect().model(model), read_records(file)
    if client:
        stored = handle.upload_dataset(client, inputs, labels, ids, subjects)
    elif probe:
        stored = handle.upload_probe(probe, inputs, labels)
    else:
        stored = handle.upload_holdout(inputs, labels, subjects)
    show(stored, as_json)
