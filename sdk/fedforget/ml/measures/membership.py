"""Tests of whether a model knows some records better than a model that never saw them would.

`calibrate` runs on the hold-out, at the worker. `score` runs on the records, at their site. Both
lean on the reference, a model trained without those records: its margin for a label is that
label's *ease*.

A task without classes has one column of margins in place of logits. A model then counts as giving a
record's label when it closes part of the gap from the reference's margin to a usual one.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedforget.ml.measures import statistics
from fedforget.protocol.findings import ByModel, Curve, Estimate
from fedforget.protocol.orders import FEWEST_SCORED

QUANTILES = 200
PRIOR_RECORDS = 10  # a class with few hold-out records leans on all the others by this much
UNUSUAL_SHARE = 0.05
FALSE_POSITIVE_RATES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
GAP_CLOSED = 1 / 3
IMPLAUSIBLE_EASE = -2.0  # the reference gives the label about 12%

Logits = Mapping[str, Tensor]
Calibration = dict[str, Tensor]


def _every_margin(logits: Tensor) -> Tensor:
    """[records, classes]: the log-odds that each label would have."""
    logits = logits.double().nan_to_num(0)
    if logits.shape[1] == 1:
        return logits.clamp(-1e6, 1e6)
    log_p, top = logits.log_softmax(1), logits.argmax(1)
    odds = log_p - log_p.exp().neg().log1p()
    exact = statistics.margins(logits, top)  # 1 - p has no precision left for the top class
    return odds.scatter(1, top[:, None], exact[:, None]).clamp(-1e6, 1e6)


def _gives(logits: Logits, model: str, labels: Tensor, calibration: Calibration) -> Tensor:
    if logits[model].shape[1] > 1:
        return statistics.is_right(logits[model], labels)
    ease = logits["reference"][:, 0]
    usual = max(calibration[f"{name}/margins"].median() for name in (model, "reference"))
    return logits[model][:, 0] > ease + GAP_CLOSED * (usual - ease).clamp(min=0)


def _of_labels(table: Tensor, labels: Tensor) -> Tensor:
    return table.gather(1, labels[:, None])[:, 0]


def _quantiles(values: Tensor) -> Tensor:
    if len(values) == 0:
        return values.new_zeros(1)
    return values.sort().values[((torch.arange(QUANTILES) + 0.5) * len(values) / QUANTILES).long()]


def _fit_lines(margin: Tensor, ease: Tensor, used: Tensor, prefix: str) -> Calibration:
    """For each class, the line of margin against ease over the `used` (record, label) pairs."""
    counts = used.sum(0)

    def mean(values: Tensor, strength: float = 1e-9) -> Tensor:
        sums = (values * used).sum(0)
        return (sums + strength * sums.sum() / counts.sum().clamp(min=1)) / (counts + strength)

    centred = ease - mean(ease)
    covariance = mean(centred * (margin - mean(margin)), PRIOR_RECORDS)
    slope = covariance / (mean(centred.square(), PRIOR_RECORDS) + 1e-12)
    intercept = mean(margin) - slope * mean(ease)
    residual = margin - intercept - slope * ease
    spread = mean(residual.square(), PRIOR_RECORDS).sqrt() + 1e-12
    return {
        f"{prefix}/lines": torch.stack([intercept, slope, spread, counts]),
        f"{prefix}/residuals": _quantiles((residual / spread)[used]),
    }


def calibrate(logits: Logits, labels: Tensor) -> Calibration:
    """What each model's margins look like on records that it never saw. Summaries only."""
    margin = {name: _every_margin(outputs) for name, outputs in logits.items()}
    is_true = labels[:, None] == torch.arange(next(iter(margin.values())).shape[1])
    counts = is_true.sum(0)
    calibration = {f"{name}/margins": _quantiles(table[is_true]) for name, table in margin.items()}
    calibration["counts"] = counts
    if "reference" in margin:
        ease = margin.pop("reference")
        unusual = ease.where(is_true, math.nan).nanquantile(UNUSUAL_SHARE, 0).nan_to_num(-1e9)
        calibration["floor"] = unusual.clamp(max=IMPLAUSIBLE_EASE) if len(counts) > 1 else unusual
        implausible = ease < calibration["floor"]
        for name, table in margin.items():
            right = _gives(logits, name, labels, calibration)[:, None]
            calibration[f"{name}/luck"] = (implausible & is_true & right).sum(0) / counts.clamp(
                min=1
            )
            # A loss has a long tail, which would bend the line of the records that are not in it.
            usual = is_true if len(counts) > 1 else ~implausible
            calibration |= _fit_lines(table, ease, usual, f"{name}/true")
            calibration |= _fit_lines(table, ease, implausible & ~is_true, f"{name}/false")
    else:
        for name, table in margin.items():
            calibration |= _fit_lines(table, torch.zeros_like(table), is_true, f"{name}/true")
    # As a remote site receives them, so that it scores exactly as a hosted one does.
    return {name: tensor.float() for name, tensor in calibration.items()}


def score(
    logits: Logits, labels: Tensor, calibration: Calibration
) -> tuple[dict[str, ByModel], dict[str, Curve]]:
    """Each test that has enough records, for each model; and the curves of some."""
    calibration = {name: tensor.cpu().double() for name, tensor in calibration.items()}
    margin = {name: _of_labels(_every_margin(outputs), labels) for name, outputs in logits.items()}
    counts = calibration["counts"]
    scores: dict[str, ByModel] = {"loss-attack": {}}
    for name, values in margin.items():  # the loss falls as the margin rises: the same ranks
        places = statistics.percentiles(values, calibration[f"{name}/margins"])
        scores["loss-attack"][name] = _as_auc(places, 1 / float(counts.sum()))
    comparable = counts[labels] >= FEWEST_SCORED
    if "reference" not in margin:
        if comparable.sum() >= FEWEST_SCORED:
            own, flat = labels[comparable], torch.zeros(int(comparable.sum()))
            scores["loss-by-class"] = {
                name: _as_auc(*_places(values[comparable], flat, own, f"{name}/true", calibration))
                for name, values in margin.items()
            }
        return scores, {}

    ease = margin.pop("reference")
    implausible = comparable & (ease < calibration["floor"][labels])
    if implausible.sum() >= FEWEST_SCORED:
        held = labels[comparable].bincount(minlength=len(counts)).double()
        scores["implausible-labels"] = {
            name: _beyond_luck(
                _gives(logits, name, labels, calibration)[implausible],
                held,
                name,
                calibration,
            )
            for name in margin
        }
    curves, has_classes = {}, len(counts) > 1
    is_easy = ease > (0 if has_classes else calibration["reference/margins"].median())
    for test, rows, against in [
        ("implausible-margins", implausible & has_classes, "false"),
        ("calibrated-membership", comparable & ~implausible, "true"),
        ("over-forgetting", comparable & is_easy, "true"),
    ]:
        if rows.sum() < FEWEST_SCORED:
            continue
        ranked = {
            name: _places(values[rows], ease[rows], labels[rows], f"{name}/{against}", calibration)
            for name, values in margin.items()
        }
        scores[test] = {name: _as_auc(*ranking) for name, ranking in ranked.items()}
        if test != "over-forgetting":
            curves[test] = {
                str(rate): {n: statistics.rate_of(p > 1 - rate) for n, (p, _) in ranked.items()}
                for rate in FALSE_POSITIVE_RATES
            }
    return scores, curves


def _beyond_luck(right: Tensor, held: Tensor, model: str, calibration: Calibration) -> Estimate:
    """The share of implausible labels that a model gives, less what it gets on unseen records.

    A label that the remaining data speaks against can only have come from the record itself, or
    from others like it: this finds a backdoor without knowing its trigger. Some honest records are
    just hard, and the hold-out says how many of those a model gets right in any case.
    """
    luck, counts = calibration[f"{model}/luck"], calibration["counts"].clamp(min=1)
    doubt = statistics.Z * float((held.square() * luck / counts).sum().sqrt()) / len(right)
    seen = statistics.rate_of(right)
    value = seen.value - float(held @ luck) / len(right)
    low = value - math.hypot(seen.value - seen.low, doubt)
    high = value + math.hypot(seen.high - seen.value, doubt)
    return Estimate(max(value, 0), max(low, 0), min(max(high, 0), 1), seen.count)


def _places(
    margin: Tensor, ease: Tensor, labels: Tensor, prefix: str, calibration: Calibration
) -> tuple[Tensor, float]:
    """How far above its class's line each record lies, as a place among the hold-out's records.

    Also one over the number of hold-out records that, in effect, they are compared with.
    """
    lines = calibration[f"{prefix}/lines"]
    intercept, slope, spread, _ = lines[:, labels]
    residual = (margin - intercept - slope * ease) / spread
    places = statistics.percentiles(residual, calibration[f"{prefix}/residuals"])
    shares = labels.bincount(minlength=lines.shape[1]) / len(labels)
    return places, float((shares.square() / lines[-1].clamp(min=1)).sum())


def _as_auc(places: Tensor, per_holdout_record: float) -> Estimate:
    """The interval allows for both samples. 1/12 is the variance of a uniform rank."""
    variance = max(float(places.var()), 1 / 48) / len(places) + per_holdout_record / 12
    return statistics.normal(float(places.mean()), variance, len(places))
