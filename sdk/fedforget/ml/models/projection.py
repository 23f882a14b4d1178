"""FedCARE's one piece of geometry."""

from torch import Tensor


def without_conflict(direction: Tensor, reference: Tensor, eps: float = 1e-12) -> Tensor:
    """The nearest vector to `direction` that does not point along `reference`.

    Eq. 13 (ascent) and Eq. 19 (the rollback filter) are both this.
    """
    overlap = direction.dot(reference).clamp(min=0)
    return direction - overlap / (reference.dot(reference) + eps) * reference
