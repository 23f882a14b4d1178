"""How much compute methods plan for. A worker keeps to this, and the preflight quotes it.

docs/benchmarks.md says where these figures have been tried.
"""

USUAL_EPOCHS = 40
FROM_SCRATCH, FINE_TUNING = 0.11, 0.24  # shares of a retraining of up to the usual length
GROWTH = 0.15  # a longer training gains ever less, so the plan grows by this power of its length
LOCAL_STEPS_COST = 2  # sites that step by themselves drift apart, and need more records
RESUMING = 0.6  # the power of the share of training that is left after a clean checkpoint
RECOVERY_EPOCHS = 3.0  # after ConDa's dampening


def planned_share(
    epochs: float, *, is_fine_tuning: bool, takes_local_steps: bool, left: float = 1.0
) -> float:
    """Of a full retraining that passes over the data `epochs` times, of which a share is `left`."""
    share = FINE_TUNING if is_fine_tuning else FROM_SCRATCH
    share *= min(1, USUAL_EPOCHS / max(epochs, 1)) ** (1 - GROWTH) * left**RESUMING
    return float(share * (LOCAL_STEPS_COST if takes_local_steps else 1))
