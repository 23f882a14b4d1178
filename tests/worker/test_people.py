"""A request that names people, whose records may be anywhere."""

import json

import pytest
from sqlalchemy import select

from fedforget import JobError, ServiceError
from fedforget_server.core.storage.blobs import Blob
from tests.support.agents import agent_for, serving

QUICK = {"parameters": {"site_deadline": 1}}


@pytest.fixture
def subjects(federation):
    """The poisoned records are "p-17"'s, who has three more at Graz. "p-5" is at Lyon and Graz."""
    people = {
        n: [f"{n}-{row // 4}" for row in range(len(own))] for n, own in federation.clients.items()
    }
    for row, name in enumerate(federation.ids["oslo"]):
        if name in federation.poisoned_ids:
            people["oslo"][row] = "p-17"
    people["graz"][:4], people["lyon"][:2] = ["p-17"] * 3 + ["p-5"], ["p-5"] * 2
    return people


@pytest.fixture
def model(server, federation, subjects):
    """Graz is remote. The hold-out has ten of "p-17"'s records."""
    model = federation.record(server.service, hosted=False, holdout=False)
    for name, own in federation.clients.items():
        if name != "graz":
            model.upload_dataset(name, own.inputs, own.labels, subjects=subjects[name])
    test = federation.test
    model.upload_holdout(test.inputs, test.labels, ["p-17"] * 10 + list(range(len(test) - 10)))
    return model


@pytest.fixture
def graz(server, model, federation, subjects):
    return agent_for(server, model, "graz", federation.clients["graz"], subjects=subjects["graz"])


def counts(matches):
    return {match.client: match.records for match in matches}


def test_a_person_is_found_at_every_site_and_purged(server, model, graz, federation, tmp_path):
    poisoned = len(federation.poisoned_ids)
    with serving(graz):
        preview = model.preflight(subjects=["p-17"])
        request = server.finish(model, subjects=["p-17"])
    report = request.report()

    assert counts(preview.matches) == {"oslo": poisoned, "graz": 3, "lyon": 0, "turin": 0}
    assert counts(request.info.matches) == {"oslo": poisoned, "graz": 3}
    assert request.verdict == "passed", request.info.summary
    assert [report["scope"][key] for key in ("people", "records", "sites")] == [1, poisoned + 3, 2]
    assert "10 of its records" in json.dumps(report["assumptions"])
    assert federation.backdoor_success(request.download(tmp_path / "result.safetensors")) < 0.1
    assert graz.retained_indices() == list(range(3, len(federation.clients["graz"])))
    request.promote()
    destroyed = {items.kind: items.count for items in request.purge().destroyed}
    assert destroyed["hosted records"] == poisoned
    assert destroyed["copies in the hold-out and probes"] == 10
    assert destroyed["deltas"] == 2 * len(federation.rounds)  # of the two sites that had any
    with server.backend.read() as db:
        stored = db.scalars(select(Blob.key).filter_by(model_name=model.name)).all()
    assert not [
        key for key in stored if b"p-17" in (server.folder / "home/objects" / key).read_bytes()
    ]


def test_one_number_can_be_narrowed_to_a_site_and_no_other_learns_of_it(server, model, graz):
    with serving(graz):
        request = server.finish(model, client="lyon", subjects=["p-5"])
    assert counts(request.info.matches) == {"lyon": 2}
    assert request.info.client == "lyon"
    assert not graz._enrolment().exclusions


def test_a_site_that_does_not_answer_leaves_the_case_open(server, model, graz):
    request = server.finish(model, subjects=["p-5"], **QUICK)

    assert (request.verdict, counts(request.info.matches)) == (
        "inconclusive",
        {"graz": None, "lyon": 2},
    )
    assert 3 not in graz.retained_indices()  # it is excluded all the same
    with pytest.raises(ServiceError, match='"graz" has not said'):
        request.promote(override_reason="in a hurry")
    with serving(graz):
        request.retry()
        server.run_next_job(model)
    assert (request.wait(0).verdict, request.report()["scope"]["records"]) == ("passed", 3)


def test_someone_who_is_nowhere_is_named(server, model, graz, federation):
    with pytest.raises(ServiceError, match='a record of "p-71"'):
        model.forget(client="oslo", subjects=["p-17", "p-71"])
    with serving(graz), pytest.raises(JobError, match=r'1 of the people .* "p-71"'):
        server.finish(model, subjects=["p-17", "p-71"])
    with pytest.raises(ServiceError, match="with `subjects`"):
        federation.record(server.service).forget(subjects=["p-17"])
