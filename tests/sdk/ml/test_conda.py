import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedforget.ml.federation.context import History
from fedforget.ml.methods.conda import contribution_ratio, dampen

tensor = torch.tensor


def test_a_case_worked_out_by_hand():
    # Two rounds of three clients. Σ|Δ| for each of five weights:
    leaver = tensor([8.0, 2.0, 4.0, 0.0, 0.0])
    others = tensor([1.0, 2.0, 1.0, 3.0, 0.0]) + tensor([3.0, 2.0, 4.0, 3.0, 0.0])
    # The mean over clients is 4, 2, 3, 2, 0. Over the leaver's, that is 1/2, 1, 3/4 and no ratio.
    ratio = contribution_ratio(History(leaver + others, 6, leaver, 2))
    assert ratio.tolist() == pytest.approx([0.5, 1, 0.75, torch.inf, torch.inf])

    weights = tensor([10.0, 20.0, -40.0, 5.0, 7.0])
    # α = 0.8 chooses the first and third. λ = 1.2 gives 0.6 and 0.9, and U caps the latter at 0.7.
    assert dampen(weights, ratio, 0.8, 1.2, 0.7).tolist() == pytest.approx([6, 20, -28, 5, 7])
    assert dampen(weights, ratio, 0.8, 0, 1).tolist() == [0, 20, 0, 5, 7]


def test_sitting_rounds_out_does_not_change_a_clients_ratio():
    # Everyone moves the weight by 1 a round. The leaver was in 2 of the 20 updates.
    assert contribution_ratio(
        History(tensor([20.0]), 20, tensor([2.0]), 2)
    ).item() == pytest.approx(1)


@given(st.integers(0, 10_000), st.floats(0.01, 3), st.floats(0, 20), st.floats(0, 1))
def test_dampening_only_shrinks_and_only_what_it_chose(seed, alpha, dampening, bound):
    random = torch.Generator().manual_seed(seed)
    weights, leaver, others = torch.randn(3, 50, generator=random)
    leaver, others = leaver.relu(), others.relu()
    ratio = contribution_ratio(History(leaver + others, 4, leaver, 1))

    edited = dampen(weights, ratio, alpha, dampening, bound)

    assert torch.equal(edited[ratio >= alpha], weights[ratio >= alpha])
    assert (edited.abs() <= weights.abs()).all()
    assert (edited * weights >= 0).all()
