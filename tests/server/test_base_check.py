"""How far back toward replaced weights an update may go."""

import contextlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.tensor_files import TensorFile
from fedforget_server.registry import base_check

# The promoted weights are all 0, and those that they replaced all 1.
WAY = {"signs": {"w": [[place, 1] for place in range(64)]}, "sums": [[2] * 32], "distances": [11.3]}


@pytest.mark.parametrize("is_delta", [True, False])
@pytest.mark.parametrize(
    ("base", "reached", "is_refused"),
    [
        (0, 1, True),
        (0, 0.6, False),
        (0.4, 1, True),
        (0.4, 0.7, False),
        (0.9, 1, False),
        (-3, 1, True),
        (2, 1, True),
    ],
)
def test_the_way_back_is_measured_from_where_honest_rounds_have_led(
    tmp_path, base, reached, is_refused, is_delta
):
    def file(name, value):
        save_file({"w": np.full(64, value, np.float32)}, tmp_path / name)
        return TensorFile(tmp_path / name)

    moved = file("moved", reached - base if is_delta else reached)
    with pytest.raises(ConflictError) if is_refused else contextlib.nullcontext():
        base_check.check([WAY], "Round 1", moved, lambda: file("base", base), is_delta=is_delta)
