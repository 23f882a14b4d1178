"""A report's page in each task's measure. The reports are real ones, of `support.operators`."""

import base64
import json
import re
import zipfile
from pathlib import Path

import pytest

from fedforget import site_log
from fedforget_server.erasures.reports import page, sites
from tests.support.browser import plain_text

HERE = Path(__file__).parent


def text_of(envelope):
    return plain_text(page.render(envelope).body.decode())


def shown(task, change=lambda report: None):
    envelope = json.loads((HERE / "reports" / f"{task}.json").read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    change(statement["predicate"])
    payload = base64.b64encode(json.dumps(statement).encode()).decode()
    return text_of({**envelope, "payload": payload}), statement["predicate"]


@pytest.mark.parametrize(
    ("task", "phrases"),
    [
        (
            "binary",
            [
                "AUROC From 0 to 1",
                "AUROC fell by 3.0 points",
                "1.6 points under",
                "Recall by class",
                "original AUROC: 0.977",
            ],
        ),
        (
            "multilabel",
            ["Mean AUROC From 0 to 1", "AUROC of the label 0 fell by 70.1", "AUROC by label"],
        ),
        ("segmentation", ["Dice of the structure 1 fell by 90.5 points", "Dice by structure"]),
        (
            "regression",
            [
                "Lower is better",
                "On the hold-out, RMSE rose by 7.2%. A rise of 2.0% is allowed",
                "4.3% over the original",
                "original score: 1;",
                "Fits the probe",
            ],
        ),
    ],
)
def test_a_report_speaks_in_its_tasks_measure(task, phrases):
    text, report = shown(task)

    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "accuracy" not in text.lower()
    original = float(re.search(r"no client trained on ([\d.]+)", text)[1])
    assert original == pytest.approx(report["accuracy"]["test"]["original"]["value"], abs=1e-3)


def test_a_gain_where_lower_is_better_is_a_fall():
    text, _ = shown("regression", lambda report: report["utility"]["drop"].update(value=-0.05))
    assert "RMSE fell by 5.0%" in text


@pytest.mark.parametrize(
    ("send_to_leaver", "words"), [(False, "was sent no new weights"), (True, "allowed it to be")]
)
def test_a_report_says_what_a_remote_site_was_asked_for_and_sent(send_to_leaver, words):
    def make_the_leaver_remote(report):
        [leaver], of_sites = report["scope"]["clients"], report["sites"]
        of_sites["hosted"].remove(leaver)
        of_sites["allowing"][leaver], of_sites["asked_for"][leaver] = ["ascent"], {"gradient": 3}
        report["parameters"]["send_to_leaver"] = send_to_leaver

    text, _ = shown("binary", make_the_leaver_remote)
    assert re.search(f"also allows ascent. It is leaving.*{words}.*A gradient: 3 times", text)


def test_orders_have_the_words_of_the_sites_own_log():
    assert {op: words.format(steps="some") for op, words in site_log.SENT.items()} == sites.ORDERS


@pytest.mark.parametrize(
    ("archive", "name"),
    [("../sdk/evidence-v1/bundle.zip", "report.json"), ("format-1/home.zip", "open.json")],
)
def test_a_report_from_before_tasks_is_in_accuracy(archive, name):
    with zipfile.ZipFile(HERE / archive) as old:
        text = text_of(json.loads(old.read(name)))
    assert re.search("Removal of .* Accuracy .* How to check this", text)
    assert "were asked for" not in text
