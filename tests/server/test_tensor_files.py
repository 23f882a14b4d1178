import hashlib
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.tensor_files import DTYPES, TensorFile

layouts = st.dictionaries(
    st.text(min_size=1, max_size=8),
    st.tuples(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 5), max_size=3)),
    max_size=6,
)


@given(layouts, st.integers(1, 40))
def test_what_is_written_in_chunks_is_read_by_the_library_and_in_chunks(layout, chunk):
    random = np.random.default_rng(0)
    arrays = {
        name: random.integers(0, 99, shape).astype(kind) for name, (kind, shape) in layout.items()
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(tensor_files, "VALUES_PER_CHUNK", chunk),
    ):
        written = tensor_files.write(arrays, Path(folder, "file"), {"note": "é"})

        assert written.sha256 == hashlib.sha256(written.path.read_bytes()).hexdigest()
        with safe_open(written.path, "pt") as file:
            assert file.metadata() == {"note": "é"}
        loaded = load_file(written.path)
        assert loaded.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name].double(), array.astype(float), strict=True)
            values = [
                v for part in TensorFile(written.path).chunks(name) for v in part.astype(float)
            ]
            assert values == array.astype(float).flatten().tolist()
