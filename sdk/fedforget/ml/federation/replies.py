"""What a site's reply has to look like. Nothing is built on one that cannot be true."""

from collections.abc import Iterator
from itertools import pairwise

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.policy import COUNTS_TO_NEAREST
from fedforget.ml.models.weights import is_finite
from fedforget.protocol import orders
from fedforget.protocol.findings import Measure
from fedforget.protocol.orders import Census, Order, Summary
from fedforget.protocol.spec import ModelSpec, mismatch

ROUNDING = 1e-6
MOST_GROWTH = 100  # times the records that a client last trained on
FEWEST_TO_COMPARE = 10  # a smaller number of examples may be only a weight in the average


class DivergedError(FedforgetError):
    """A site sent NaN or infinity: it is faulty, or the training has diverged."""


def check(
    client: str,
    order: Order,
    inputs: Inputs,
    reply: Reply,
    spec: ModelSpec,
    measure: Measure,
    *,
    held: int | None,
    trained_on: float,
) -> None:
    """`held` is how many records the site said that it has, once it has said."""
    summary = reply.summary
    faults = _count_faults(summary, held)
    if isinstance(order, orders.Count):
        faults = _census_faults(order, summary.census, spec, trained_on)
    fault = next(faults, None) or _score_fault(summary, inputs, measure)
    if (scale := summary.input_scale) and {len(scale.mean), len(scale.deviation)} != {
        spec.input_shape[0]
    }:
        fault = "its means and deviations are not one a channel"
    if isinstance(order, orders.TrainingOrder) and (summary.examples or reply.weights):
        fault = fault or _weights_fault(order, inputs, reply, spec)
    if fault:
        raise FedforgetError(f'Site "{client}" is faulty: {fault}. Mend its agent, then retry.')
    if not is_finite(reply.weights):
        raise DivergedError(
            f'Site "{client}" sent NaN or infinity. Check its records, and the learning rate.'
        )


def _count_faults(summary: Summary, held: int | None) -> Iterator[str]:
    if min(summary.flops, summary.examples, summary.steps) < 0:
        yield "it sent a negative count"
    if held is not None and summary.examples > held:
        yield f"it says that it used {summary.examples} records, having counted {held}"


def _census_faults(
    order: orders.Count, census: Census | None, spec: ModelSpec, trained_on: float
) -> Iterator[str]:
    if census is None:
        yield "it did not count its records"
        return
    classes = spec.record_classes
    for counts in (census.retained_by_class, census.forgotten_by_class):
        if len(counts) != classes or min(*counts, census.retained, census.forgotten) < 0:
            yield f"its counts are not {classes} numbers of records, one a class"
    by_class = sum(census.retained_by_class) + sum(census.forgotten_by_class)
    rounded_up = 2 * classes * COUNTS_TO_NEAREST
    if max(census.retained + census.forgotten, by_class - rounded_up) > census.records:
        yield f"its counts add up to more than its {census.records} records"
    excluded = range(classes) if order.exclude.everything else order.exclude.classes
    keeps_any = order.exclude.everything and census.retained
    if keeps_any or any(census.retained_by_class[label] for label in excluded):
        yield "it counts excluded records among those that it keeps"
    if trained_on >= FEWEST_TO_COMPARE and census.retained > MOST_GROWTH * trained_on:
        yield f"it counts {census.retained} records, and last trained on {trained_on:g}"


def _score_fault(summary: Summary, inputs: Inputs, measure: Measure) -> str | None:
    models = inputs.keys() - {"calibration"}
    tables = [*summary.scores.items()]
    tables += [("", scores) for curve in summary.curves.values() for scores in curve.values()]
    for test, scores in tables:
        needed = models if test == "accuracy" else models - {"reference"}
        if not needed <= scores.keys() <= models:
            return "it did not score the models that it was sent"
        is_unbounded = test == "accuracy" and measure.is_relative
        for e in scores.values():
            ends = [e.low, e.value, e.high] if is_unbounded else [0, e.low, e.value, e.high, 1]
            is_ordered = all(a <= b + ROUNDING for a, b in pairwise(ends))
            if not (is_ordered and 0 < e.count <= summary.examples):
                return (
                    f"it sent a score of {e.value:g} ({e.low:g} to {e.high:g}) "
                    f"over {e.count} of its {summary.examples} records"
                )
    if (drop := summary.drop) and not (
        drop.low <= drop.value <= drop.high and 0 < drop.count <= summary.examples
    ):
        return f"it sent a loss of {drop.value:g} ({drop.low:g} to {drop.high:g})"
    return None


def _weights_fault(order: Order, inputs: Inputs, reply: Reply, spec: ModelSpec) -> str | None:
    shapes = {name: tensor.shape for name, tensor in reply.weights.items()}
    if isinstance(order, orders.TrainHead):
        wanted = {name: tensor.shape for name, tensor in inputs["head"].items()}
        return None if shapes == wanted else "the weights that it sent are not the head's"
    return mismatch(spec.exchanged, shapes)
