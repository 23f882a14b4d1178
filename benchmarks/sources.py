"""The benchmarks' data sets."""

from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import make_classification

from benchmarks import models
from fedforget.ml import datasets
from fedforget.ml.models.records import Records, seeded

# Files of the fortune program, by their topic.
TOPICS = ["computers", "politics", "science", "work", "art", "definitions", "men-women", "linux"]
TOKENS = 48
TABLE_RECORDS, TABLE_TESTED, EVENT_RATE = 60_000, 20_000, 0.05


def _split(records: Records, tested: int) -> tuple[Records, Records]:
    shuffled = records.sample(len(records), seeded(0))
    return shuffled[tested:], shuffled[:tested]


def _sayings(folder: Path) -> tuple[Records, Records]:
    texts = [(folder / topic).read_text().split("\n%\n") for topic in TOPICS]
    labels = torch.tensor([label for label, own in enumerate(texts) for _ in own])
    tokens = models.tokens_of([text for own in texts for text in own], TOKENS)
    return _split(Records.of(tokens, labels), len(labels) * 2 // 5)


def _table() -> tuple[Records, Records]:
    """Made up: 40 columns, and an event in one record of twenty."""
    inputs, labels = make_classification(
        TABLE_RECORDS,
        40,
        n_informative=14,
        n_clusters_per_class=6,
        weights=[1 - EVENT_RATE],
        flip_y=0.005,
        random_state=0,
    )
    columns = torch.tensor(inputs / inputs.std(0)).float()
    return _split(Records.of(columns, torch.tensor(labels)), TABLE_TESTED)


@cache
def load(source: str, data_dir: Path) -> tuple[Records, Records]:
    """The records to train on, and to test on. Images are read once, and kept as tensors."""
    if source == "table":
        return _table()
    if source == "fortunes":
        return _sayings(data_dir / source)
    if source in {"digits", "breast-cancer"}:
        data = datasets.load(source, data_dir)
        return data.train, data.test
    if not (kept := data_dir / f"{source}.pt").exists():
        folder = data_dir / source
        data = datasets.load(str(folder) if folder.is_dir() else source, data_dir)
        torch.save([part.read() for part in (data.train, data.test)], kept)
    train, test = (Records.of(*part) for part in torch.load(kept, mmap=True))
    return train, test
