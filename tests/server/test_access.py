import re
from datetime import timedelta

import httpx
import pytest
from sqlalchemy import update

import fedforget
from fedforget_server.access.tables import Token
from fedforget_server.core.database import now
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.lookup import get_request
from tests.support.checks import refused
from tests.support.federation import Tiny
from tests.support.processes import Process

ADMIN, SITE = {"admin"}, {"site"}
OPERATOR = ADMIN | {"operator"}
OFFICER = OPERATOR | {"officer"}
READER = OFFICER | {"auditor"}
ANYONE = READER | SITE | {None}
RULES = {
    operation: roles
    for roles, operations in [
        (ANYONE, "is_alive is_ready get_signing_keys"),
        (ADMIN, "create_token list_tokens revoke_token rotate_signing_key"),
        (ADMIN, "add_webhook list_webhooks remove_webhook"),
        (
            READER,
            """list_models get_model list_clients list_checkpoints get_checkpoint list_rounds
            list_unlearn_requests get_unlearn_request get_report get_receipt get_job list_events
            export_log get_signed_head get_metrics download_evidence get_check get_run""",
        ),
        (
            OPERATOR,
            """register_model declare set_retention set_schedule readmit_client
            upload_checkpoint download_checkpoint
            upload_update upload_result commit_round abandon_round upload_dataset upload_holdout
            upload_probe download_result open_scope_commitment
            cancel_request retry_request promote_request purge_request download_frozen begin_check
            download_run_weights upload_run_result commit_run_round finish_run""",
        ),
        (OFFICER, "create_unlearn_request create_unlearn_requests extend_deadline set_legal_hold"),
        (OFFICER, "expedite_request"),
        (
            SITE,
            """get_enrolment heartbeat describe_site_data acknowledge_exclusions get_work
            note_canaries
            download_input download_frozen_for_a_site
            reply_with_weights reply""",
        ),
    ]
    for operation in operations.split()
}


def operations(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [(m, path, op["operationId"]) for path, ops in paths.items() for m, op in ops.items()]


def test_every_route_has_a_rule_and_keeps_it(server, tiny):
    callers = {None: httpx.Client(base_url=server.url)}
    for role in READER | SITE:
        limits = {"models": [tiny.name], "client": "oslo"} if role == "site" else {}
        callers[role] = server.http_as(server.service.create_token(role, **limits).token)

    assert {name for _, _, name in operations(server)} == RULES.keys()
    for method, path, name in operations(server):
        for role, http in callers.items():
            status = http.request(method, re.sub(r"\{\w+\}", "1", path)).status_code
            expected = None if role in RULES[name] else 401 if role is None else 403
            assert (status if status in {401, 403} else None) == expected, (name, role, status)
            assert status < 500


def test_a_token_reaches_nothing_of_other_models(server, tiny):
    tiny.train("a", "b")
    request = server.finish(tiny.model, clients=["a"])
    token = server.service.create_token("operator", models=[Tiny(server.service).name]).token
    http = server.http_as(token)
    ids = {"model": tiny.name, "request_id": request.id, "job_id": request.job_id}
    ids |= {"checkpoint_id": tiny.model.head, "number": 9, "client": "a", "name": "x"}
    bodies = {
        "commit_run_round": {"examples": {"a": 1}, "sha256": "0" * 64},
        "declare": {"clean_start": True},
        "set_retention": {"keep_deltas": False},
        "set_schedule": {"every_seconds": 60},
        "readmit_client": {"reason": "x"},
        "extend_deadline": {"months": 1, "reason": "x"},
        "set_legal_hold": {"held": True, "reason": "x"},
    }

    for method, path, name in operations(server):
        if "{" in path and "operator" in RULES[name]:
            answer = http.request(method, path.format(**ids), json=bodies.get(name))
            assert answer.status_code == 403, name
    for path in ("/models", "/unlearn-requests", "/audit-log", "/metrics", "/audit-log/export"):
        assert tiny.name not in http.get(path).text


@pytest.mark.parametrize("option", ["promote_on_pass", "hold_training", "set_aside_rounds"])
def test_an_officer_cannot_promote_or_stop_training_by_way_of_a_request(server, tiny, option):
    tiny.train("a", "b")
    officer = fedforget.connect(server.url, server.service.create_token("officer").token)
    with refused(403, "wrong-role"):
        officer.model(tiny.name).forget(clients=["a"], **{option: True})
    assert officer.requests(model=tiny.name) == []
    request = officer.model(tiny.name).forget(clients=["a"], reference="DSR/2027/14")
    assert request.extend(1, "Many sites").set_legal_hold(True, "A claim").info.legal_hold


def test_ids_that_a_site_did_not_know_are_shown_only_to_operators_and_whoever_typed_them(
    server, tiny
):
    tiny.train("a", "b")
    for client in "ab":
        server.service.create_token("site", models=[tiny.name], client=client)
    filer, *others = (
        fedforget.connect(server.url, server.service.create_token(role).token)
        for role in ("officer", "operator", "officer", "auditor")
    )
    request = filer.model(tiny.name).forget(client="a", ids=["p-17"])
    with server.backend.write() as db:
        row = get_request(db, request.id)
        row.job.unmatched = row.exclusions[0].unbound
        lifecycle.fail(db, row.job, "One id is unknown.")

    errors = [service.request(request.id).info.error for service in (filer, *others)]
    assert ["p-17" in error for error in errors] == [True, True, False, False]


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_a_token_stops_working(server, how):
    made = server.service.create_token("auditor")
    service = fedforget.connect(server.url, made.token)
    service.models()
    if how == "revoked":
        server.service.revoke_token(made.id)
    else:
        with server.backend.write() as db:
            db.execute(update(Token).filter_by(id=made.id).values(expires_at=now() - timedelta(1)))
    with refused(401, "unauthorized"):
        service.models()


def test_the_first_start_shows_an_admin_token_once_and_stores_only_its_hash(tmp_path):
    log = tmp_path / "log"
    process = Process.fedforget(
        ["serve", "--port", 0], log, r"on (http\S+)", home=tmp_path / "home"
    )
    process.stop()
    process.start()
    try:
        [token] = re.findall(r"FEDFORGET_TOKEN=(\S+)", log.read_text())
        assert fedforget.connect(process.banner[1], token).models() == []
    finally:
        process.stop()
    files = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert not any(token.encode() in path.read_bytes() for path in files)
