import secrets

import numpy as np
import pytest
import torch
from minio.versioningconfig import VersioningConfig
from safetensors.torch import load_file
from sqlalchemy import text

from fedforget.evidence.verification import verify_file
from fedforget_server.core.database import Table
from fedforget_server.core.storage.stores import S3Store
from fedforget_server.erasures import purge as purges
from tests.support.checks import read_sums, refused, stored_keys
from tests.support.federation import Tiny
from tests.support.processes import Server

ANYWAY = {"override_reason": "for the test"}


def everything_stored(server, request):
    """Every version of every object, and the database's own files, its write-ahead log too."""
    store, roots = server.backend.store, [server.backend.settings.folder]
    contents = []
    if isinstance(store, S3Store):
        for item in store.client.list_objects(bucket_name=store.bucket, include_version=True):
            where = {"object_name": item.object_name, "version_id": item.version_id}
            contents.append(store.client.get_object(bucket_name=store.bucket, **where).read())
        with server.backend.database.engine.connect() as connection:
            connection.execute(text("CHECKPOINT"))
        roots.append(request.getfixturevalue("stack").folder / "postgres")
    files = [path for root in roots for path in root.rglob("*") if path.is_file()]
    return [*contents, *(path.read_bytes() for path in files)]


def as_bytes(tensor):
    return tensor.flatten()[:16].numpy().tobytes()


@pytest.mark.parametrize("granularity", ["client", "instance", "class"])
def test_a_byte_search_finds_nothing_that_was_purged(either, granularity, request, tmp_path):
    if isinstance(store := either.backend.store, S3Store):
        store.client.set_bucket_versioning(
            bucket_name=store.bucket, config=VersioningConfig("Enabled")
        )
    torch.manual_seed(secrets.randbits(32))  # no bytes in common with another test's model
    tiny, words = Tiny(either.service), [secrets.token_hex(8) for _ in range(3)]
    inputs, labels = torch.randn(30, 4), torch.arange(30) % 3
    ids = [words[0], *(f"other-{row}" for row in range(1, 30))]
    tiny.model.upload_dataset("a", inputs, labels, ids)
    tiny.host("b")
    start = tiny.head()["3.weight"]
    updates = tiny.train("a", "b")
    delta, others = (updates[client][0]["3.weight"] - start for client in "ab")
    doomed = {
        "record": as_bytes(inputs[0]),
        "delta": as_bytes(delta),
        "sums": as_bytes(delta.abs()),
        "totals": as_bytes(delta.abs() + others.abs()),
        "registered weights": as_bytes(start),
        "trained weights": as_bytes(tiny.head()["3.weight"]),
        **{name: word.encode() for name, word in zip(["id", "reason", "note"], words, strict=True)},
    }
    scope = {
        "client": {"clients": ["a"]},
        "instance": {"client": "a", "ids": ids[:1]},
        "class": {"classes": [0]},
    }[granularity]
    erasure = tiny.model.forget(**scope, method="retrain", reason=words[1]).wait()
    erasure.promote(override_reason=words[2])
    report = erasure.download_report(tmp_path / "report.json")

    def found():
        contents = everything_stored(either, request)
        return {name for name, needle in doomed.items() if any(needle in c for c in contents)}

    preview = erasure.purge(dry_run=True)
    assert found() == doomed.keys()
    assert erasure.purge().destroyed == preview.destroyed
    assert found() == set()
    (key := tmp_path / "key.pem").write_text(either.service.signing_keys())
    bundle, head = (
        erasure.download_evidence(tmp_path / "b.zip"),
        tiny.model.download_head(tmp_path / "w"),
    )
    assert len(verify_file(bundle, key, checkpoint=head, kept=[report]).checks) == 5


@pytest.fixture
def promoted(server, tiny):
    tiny.train("a", "b", "c")
    request = server.finish(tiny.model, clients=["a"])
    request.promote(**ANYWAY)
    return request


def test_a_purge_waits_for_promotion_and_for_any_legal_hold(server, tiny, promoted):
    later = server.finish(tiny.model, clients=["b"])
    with refused(409, "not-promoted"):
        later.purge()
    later.set_legal_hold(True, "litigation")
    with refused(409, "legal-hold", later.id):
        promoted.purge()
    later.set_legal_hold(False, "settled")
    promoted.purge()
    later.promote(**ANYWAY)


def test_a_legal_hold_outlasts_the_cancelling_of_its_request(server, tiny, promoted):
    later = server.finish(tiny.model, clients=["b"]).set_legal_hold(True, "litigation").cancel()
    with refused(409, "legal-hold", later.id):
        promoted.purge()


def test_totals_are_rebuilt_from_the_rest(server, tiny, promoted):
    tiny.train("b")
    promoted.purge()
    folded = read_sums(server, tiny)

    assert {name: count for name, (_, count) in folded.items()} == {"b": 2, "c": 1, "all": 3}
    for name, total in folded["all"][0].items():
        np.testing.assert_array_equal(total, folded["b"][0][name] + folded["c"][0][name])
    assert server.finish(tiny.model, clients=["b"], method="conda").state == "succeeded"


def test_the_receipt_names_who_downloaded_what_is_gone(server, tiny, promoted):
    old, token = tiny.model.rounds()[0].result_id, server.service.create_token("operator")
    server.http_as(token.token).get(f"/checkpoints/{old}/file").raise_for_status()

    assert (token.id, old) in [(r.actor, r.checkpoint_id) for r in promoted.purge().recipients]
    assert server.http.get(f"/checkpoints/{old}/file").status_code == 410
    assert server.http.get(f"/unlearn-requests/{promoted.id}/scope").status_code == 410


def test_an_interrupted_purge_has_no_receipt_until_it_is_resumed(
    server, tiny, promoted, monkeypatch
):
    def unplugged(key):
        raise OSError("the store is down")

    before = stored_keys(server, tiny)
    with monkeypatch.context() as patch:
        patch.setattr(server.backend.store, "delete", unplugged)
        with pytest.raises(OSError, match="down"):
            purges.purge(server.backend, promoted.id, "admin", dry_run=False)
    assert server.http.get(f"/unlearn-requests/{promoted.id}/receipt").status_code == 409
    for upload in (lambda: tiny.host("a"), lambda: tiny.model.upload_checkpoint(tiny.net)):
        with refused(409, "purge-unfinished", promoted.id):
            upload()

    assert promoted.purge() == promoted.purge()
    gone = before - stored_keys(server, tiny)
    assert gone
    assert not any((server.backend.store.folder / key).exists() for key in gone)


def test_weights_declared_clean_outlive_a_purge_until_the_client_joined(server):
    tiny = Tiny(server.service, clean_start=True)
    tiny.train("b")
    tiny.train("a", "b")
    request = server.finish(tiny.model, clients=["a"])
    request.promote(**ANYWAY)
    request.purge()
    assert [c.purged for c in tiny.model.checkpoints()] == [False, False, True, False]


def test_purged_records_cannot_be_uploaded_again(server, tiny):
    tiny.host("a")
    tiny.train("a")
    request = server.finish(tiny.model, client="a", ids=["a-3"])
    request.promote(**ANYWAY)
    request.purge()
    with refused(409, "forgotten-records", "1 of the records"):
        tiny.host("a")
    assert server.finish(tiny.model, client="a", ids=["a-3"]).report()["exact"]


@pytest.mark.parametrize("method", ["auto", "fedcare"])
def test_a_backdoor_and_then_a_class_go_and_neither_comes_back(
    server, federation, method, tmp_path
):
    model, sevens = federation.record(server.service), federation.test[federation.test.labels == 7]
    remaining = {name: r for name, r in federation.clients.items() if name != "oslo"}

    def erase_and_train_on(data, run, **request):
        erasure = server.finish(model, **request)
        assert erasure.verdict != "failed", erasure.info.summary
        erasure.promote(**ANYWAY)
        erasure.purge()
        head = load_file(model.download_head(tmp_path / "head.safetensors"))
        for number, (updates, head) in enumerate(federation.train(head, data, 5), 1):  # noqa: B020
            model.record_round(number, updates, head, run=run)
        return head

    head = erase_and_train_on(remaining, "second", clients=["oslo"])
    assert federation.accuracy(head, sevens) > 0.9
    without_sevens = {name: r[r.labels != 7] for name, r in remaining.items()}
    head = erase_and_train_on(without_sevens, "third", classes=["seven"], method=method)

    assert federation.backdoor_success(head) < 0.1
    assert federation.accuracy(head, sevens) == 0
    assert federation.accuracy(head, federation.test[federation.test.labels != 7]) > 0.93


def objects_of(server, tiny):
    return [(server.backend.store.folder / key).read_bytes() for key in stored_keys(server, tiny)]


def test_a_result_that_was_retried_does_not_survive(server, tiny):
    tiny.train("a", "b", "c")
    request = server.finish(tiny.model, clients=["a"])
    first_try = request.info.checkpoint_id
    request.retry()
    server.run_next_job(tiny.model)
    request.promote(**ANYWAY)

    [kept] = [each.checkpoints for each in request.purge().remains if each.checkpoints]

    assert server.http.get(f"/checkpoints/{first_try}/file").status_code == 410
    assert (
        [c.id for c in tiny.model.checkpoints() if not c.purged]
        == kept
        == [tiny.model.refresh().head]
    )


def test_the_leavers_records_go_from_the_holdout_and_probes_too(server, tiny):
    own, unseen, labels = torch.randn(12, 4), torch.randn(12, 4), torch.arange(12) % 3
    tiny.model.upload_dataset("a", own, labels)
    tiny.host("b")
    tiny.model.upload_holdout(torch.cat([unseen, own[:3]]), torch.cat([labels, labels[:3]]))
    tiny.model.upload_probe("theirs", own[5:], (labels[5:] + 1) % 3)
    tiny.train("a", "b")
    request = server.finish(tiny.model, clients=["a"], method="retrain")
    request.promote(**ANYWAY)

    destroyed = {items.kind: items.count for items in request.purge().destroyed}

    stored = b"".join(objects_of(server, tiny))
    assert not any(as_bytes(record) in stored for record in own)
    assert all(as_bytes(record) in stored for record in unseen)
    assert destroyed["copies in the hold-out and probes"] == 10


def test_cancelled_and_overlapping_requests_lose_their_ids_and_words(server, tiny):
    tiny.host("a"), tiny.host("b"), tiny.train("a", "b")
    tiny.model.forget(client="a", ids=["a-10", "a-2"], reason="Ms Berg wrote").cancel()
    request = server.finish(tiny.model, client="a", ids=["a-10"], method="retrain")
    request.promote(**ANYWAY)
    still_open = server.finish(tiny.model, client="a", ids=["a-10", "a-3"], reason="Ms Berg rang")
    unrelated = server.finish(tiny.model, client="a", ids=["a-4"], reason="Mr Ek wrote")

    request.purge()

    stored = b"".join(objects_of(server, tiny))
    assert (b"a-10" in stored, b"Ms Berg" in stored) == (False, False)
    assert unrelated.refresh().info.reason == "Mr Ek wrote"
    still_open.promote(**ANYWAY)
    assert still_open.purge().destroyed


def test_a_site_that_no_longer_holds_a_class_loses_the_deltas_in_which_it_did(server, tiny):
    tiny.host("b")
    start, updates = tiny.head()["3.weight"], tiny.train("a", "b")
    tiny.model.upload_dataset("a", torch.randn(20, 4), 1 + torch.arange(20) % 2)
    request = server.finish(tiny.model, classes=[0], method="retrain")
    request.promote(**ANYWAY)
    delta = as_bytes(updates["a"][0]["3.weight"] - start)
    assert any(delta in content for content in objects_of(server, tiny))
    request.purge()
    assert not any(delta in content for content in objects_of(server, tiny))


def test_an_open_snapshot_neither_blocks_a_purge_nor_keeps_its_words(real, request):
    """As `pg_dump` holds one, with a lock on every table."""
    tiny, words = Tiny(real.service), secrets.token_hex(8)
    tiny.train("a", "b")
    erasure = tiny.model.forget(clients=["a"], reason=words).wait()
    erasure.promote(override_reason=words)
    with real.backend.write() as db:
        db.execute(text("ANALYZE"))
    with real.backend.read() as dump:
        dump.execute(text(f"LOCK {', '.join(Table.metadata.tables)} IN ACCESS SHARE MODE"))
        dump.execute(text("SELECT count(*) FROM unlearn_requests"))
        erasure.purge()
        assert not any(words.encode() in content for content in everything_stored(real, request))


def test_no_receipt_is_signed_for_a_bucket_with_object_lock(stack, tmp_path):
    settings = stack.fresh_settings()
    store = S3Store(settings["store_url"], "url")
    store.client.make_bucket(store.bucket, object_lock=True)
    with Server(tmp_path, **settings) as server:
        tiny = Tiny(server.service)
        tiny.train("a", "b")
        request = server.finish(tiny.model, clients=["a"])
        request.promote(**ANYWAY)
        with refused(409, "store-locked", "Object Lock"):
            request.purge()
        assert not tiny.model.checkpoints()[0].purged
