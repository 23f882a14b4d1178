"""Each task's loss and measure, against torch's and scikit-learn's own."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from fedforget.ml.federation.context import split_holdout
from fedforget.ml.measures import statistics
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import train_locally
from fedforget.ml.tasks import task_for
from fedforget.protocol.spec import ModelSpec, Training
from tests.support.processes import FACTORIES

seeds = st.integers(0, 10_000)


def task(name, **recipe):
    return task_for(ModelSpec("", (1,), 3, (), Training(**recipe), task=name), ())


@given(seeds)
def test_auroc_is_scikit_learns_with_ties(seed):
    scores = torch.randint(5, (40, 3), generator=seeded(seed)).float()
    labels = (torch.arange(120).view(40, 3) + seed) % 4 == 0
    assert task("multilabel").quality(scores, labels) == pytest.approx(
        roc_auc_score(labels, scores)
    )


@given(seeds)
def test_dice_is_the_f1_of_the_structures_pixels(seed):
    logits = torch.randn(6, 3, 4, 4, generator=seeded(seed))
    masks, own = torch.randint(3, (6, 4, 4), generator=seeded(seed + 1)), task("segmentation")
    wanted = f1_score(masks.flatten(), logits.argmax(1).flatten(), labels=[1, 2], average="macro")
    assert own.quality(*own.observe(logits, masks)) == pytest.approx(wanted)


@given(seeds, st.floats(0.1, 30))
def test_a_binary_loss_is_torchs_with_pos_weight(seed, weight):
    logit, labels = torch.randn(9, generator=seeded(seed)), torch.arange(9) % 2
    own = task("binary", class_weights=(1, weight))
    wanted = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))(logit, labels.float())
    torch.testing.assert_close(own.training_loss(own.outputs(logit), labels), wanted)


def test_a_language_models_labels_may_be_the_tokens_or_already_moved():
    tokens, mask = torch.tensor([[3, 4, 5, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]])
    inputs = {"input_ids": tokens, "attention_mask": mask}
    for labels in (tokens, torch.tensor([[4, 5, -100, -100, -100]])):
        trimmed, targets = task("causal-lm").prepare(inputs, labels)
        assert (trimmed["input_ids"].tolist(), targets.tolist()) == ([[3, 4, 5]], [[4, 5, -100]])


def test_the_jackknifes_interval_covers_95_times_in_100():
    def covers(seed):
        values = torch.randn(200, generator=seeded(seed))
        found = statistics.jackknife(lambda rows: values[rows].mean()[None], 200, -9, 9)[0]
        return found.low < 0 < found.high

    assert 275 <= sum(map(covers, range(300))) <= 295


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60))
def test_one_persons_records_stay_in_one_part_of_the_holdout(people):
    records = Records.of(torch.zeros(len(people), 1), torch.zeros(len(people)))
    tuning, audited = (
        part.rows.tolist() if part else [] for part in split_holdout(records, people)
    )
    assert sorted(tuning + audited) == list(range(len(people)))
    assert {people[row] for row in tuning}.isdisjoint(people[row] for row in audited)


def test_a_round_follows_every_part_of_the_recipe(federation):
    weights, augment = (1.0,) * 5 + (3.0,) * 5, "tests.support.networks:jitter"
    recipe = Training(
        lr=0.3,
        class_weights=weights,
        label_smoothing=0.2,
        clip_norm=0.5,
        proximal_mu=2,
        augment=augment,
    )
    network = Network(
        replace(federation.network.spec, training=recipe), allowed=FACTORIES, accelerate=False
    )
    batches = list(federation.clients["lyon"][:60].batches(20))
    net = copy.deepcopy(network.load(federation.start)).train()
    optimizer, start = torch.optim.SGD(net.parameters(), 0.3), copy.deepcopy(list(net.parameters()))
    torch.manual_seed(5)
    for batch in batches:
        outputs = net(batch.inputs + 0.5 * torch.randn_like(batch.inputs))
        loss = nn.CrossEntropyLoss(torch.tensor(weights), label_smoothing=0.2)(
            outputs, batch.labels
        )
        optimizer.zero_grad()
        (
            loss + sum((p - s).square().sum() for p, s in zip(net.parameters(), start, strict=True))
        ).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()

    reached = train_locally(network, federation.start, batches[0], recipe, 5, batches)
    torch.testing.assert_close(reached, dict(net.state_dict()))
