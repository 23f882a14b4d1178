"""Records in the forms in which people have them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

from fedforget import FedforgetError
from fedforget.protocol.records import IGNORED, RecordsError, tidy_labels
from fedforget.protocol.spec import InputSpec, ModelSpec
from fedforget.site_data import records_of

IMAGES = ModelSpec("cnn", (1, 4, 4), 3, ())
TEXT = replace(
    IMAGES,
    input_shape=(5,),
    input_dtype="int64",
    named_inputs=(
        InputSpec("input_ids", (5,), "int64"),
        InputSpec("attention_mask", (5,), "int64"),
    ),
)
PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 4), dtype=np.uint8)
INPUTS, CLASSES = torch.tensor(PIXELS)[:, None] / 255, [0, 1, 2, 2, 1, 0]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, CLASSES, strict=True)


@pytest.mark.parametrize(
    "dataset",
    [
        [
            {"img": Image.fromarray(p), "label": c, "id": "x"}
            for p, c in zip(PIXELS, CLASSES, strict=True)
        ],
        [(x.double().numpy(), np.uint8(c), "x") for x, c in zip(INPUTS, CLASSES, strict=True)],
        [(x, torch.eye(3)[c]) for x, c in zip(INPUTS, CLASSES, strict=True)],
        [(x, [float(c)]) for x, c in zip(INPUTS, CLASSES, strict=True)],
        Stream(),
    ],
)
def test_each_form_gives_the_same_records(dataset):
    records = records_of(IMAGES, dataset, None)
    assert records.labels.tolist() == records.read()[1].tolist() == CLASSES
    torch.testing.assert_close(records.inputs, INPUTS)


def test_rows_of_unequal_length_need_a_collate_function_and_keep_their_fingerprints():
    rows = [{"input_ids": [7] * n, "attention_mask": [1] * n, "label": n % 3} for n in (2, 9, 4)]

    def collate(batch):
        padded = {
            k: pad_sequence([torch.tensor(r[k]) for r in batch], True) for k in list(rows[0])[:2]
        }
        return padded | {"labels": torch.tensor([row["label"] for row in batch])}

    with pytest.raises(FedforgetError, match="`collate` function"):
        records_of(TEXT, rows, None)
    records = records_of(TEXT, rows, collate)
    assert records.read()[0]["attention_mask"].sum(1).tolist() == [2, 9, 4]
    assert [array.shape[1] for array in records.arrays()] == [4, 18, 8]


def test_a_random_crop_changes_a_mask_together_with_its_image():
    class Flipped(list):
        def __getitem__(self, row):
            mask = torch.rand(4, 4) > 0.5
            return {"image": mask[None].float(), "mask": mask}

    spec = replace(IMAGES, task="segmentation", num_classes=2)
    images, masks = records_of(spec, Flipped(range(5)), None).read()
    assert images[:, 0].long().equal(masks)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=9),
    st.sampled_from(["uint8", "int32", "float16", "float64"]),
    st.sampled_from([lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]]),
)
def test_labels_of_any_shape_and_type_mean_the_same_classes(classes, dtype, shaped):
    tidy = tidy_labels(IMAGES, shaped(np.array(classes)).astype(dtype), (1, 4, 4))
    assert (tidy.tolist(), tidy.dtype) == (classes, np.int64)


@pytest.mark.parametrize(
    ("task", "labels", "cause"),
    [
        ("multiclass", [[1, 1, 0]], 'task="multilabel"'),
        ("multiclass", [0.5], '"0.5"'),
        ("multiclass", [-1], '"-1"'),
        ("multilabel", [[0, 2, 0]], "0s and 1s"),
        ("segmentation", [[[0] * 3] * 4], r"each of the \[4, 4\] places"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_refused(task, labels, cause):
    with pytest.raises(RecordsError, match=cause):
        tidy_labels(replace(IMAGES, task=task), np.array(labels), (1, 4, 4))


def test_255_is_a_void_pixel_unless_it_may_be_the_one_structure():
    masks, spec = np.array([[[0, 255]]], np.uint8), replace(IMAGES, task="segmentation")
    assert tidy_labels(spec, masks, (1, 1, 2)).tolist() == [[[0, IGNORED]]]
    with pytest.raises(RecordsError, match="divide by 255"):
        tidy_labels(replace(spec, num_classes=2), masks, (1, 1, 2))
