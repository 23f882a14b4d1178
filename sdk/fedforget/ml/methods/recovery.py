"""FedCARE's recovery (section 3.3): train only the head, and never back toward the original."""

from fedforget.ml.federation.context import JobContext
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.projection import without_conflict
from fedforget.ml.models.weights import Weights, flatten, with_vector
from fedforget.protocol import orders


def recover(
    job: JobContext,
    unlearned: Weights,
    rounds: int,
    *,
    freeze: bool = True,
    filter_rollback: bool = True,
) -> Weights:
    federation, network = job.federation, job.network
    names = network.head.parameter_names if freeze else network.parameter_names
    if not names:  # the whole head is tied to the backbone
        return unlearned
    original = job.original if filter_rollback else unlearned
    rollback = flatten(original, names) - flatten(unlearned, names)  # Eq. 18
    # A site must not reuse the features of another backbone, even from an earlier try at this job.
    features_key = f"{federation.exchanges}/{sum(float(w.sum()) for w in unlearned.values())}"

    def train_head(weights: Weights, seed: int) -> Weights:
        def order(name: str) -> orders.Order:
            return orders.TrainHead(
                exclude=federation.exclude.at(name),
                seed=derive_seed(seed, name),
                features_key=features_key,
            )

        inputs = {"model": unlearned, "head": {name: weights[name] for name in names}}
        return weights | federation.average(federation.retained, order, inputs)

    weights = unlearned
    for done in range(rounds):
        job.report("recovering", done / rounds)
        seed = derive_seed(job.seed, "recovery", done)
        like = federation.schedule[-1 - done % len(federation.schedule)]
        trained = (
            train_head(weights, seed) if freeze else federation.train_round(weights, like, seed)
        )
        start = flatten(weights, names)
        step = without_conflict(flatten(trained, names) - start, rollback)  # Eq. 19
        weights = with_vector(trained, names, start + step)
    return weights
