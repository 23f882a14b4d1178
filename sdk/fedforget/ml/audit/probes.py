"""Whether a model gives a probe's labels."""

from torch import Tensor

from fedforget.ml.federation.rounds import MOST_SCORED
from fedforget.ml.measures import statistics
from fedforget.ml.measures.membership import UNUSUAL_SHARE
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.findings import Estimate


def match_rate(
    network: Network, weights: Weights, probe: Records, unseen_margins: Tensor | None
) -> Estimate:
    """Without classes, a record matches unless its loss is unusual for the hold-out."""
    scored = network.score(weights, probe.sample(MOST_SCORED, seeded(0)))
    if network.spec.has_classes:
        return statistics.rate_of(statistics.is_right(*scored.observed))
    assert unseen_margins is not None
    return statistics.rate_of(scored.margins > unseen_margins.quantile(UNUSUAL_SHARE))
