"""Against MinIO. Whatever hands out credentials is a mock on the loopback."""

import json
import os
import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from minio import MinioAdmin
from minio.commonconfig import ENABLED
from minio.credentials import AssumeRoleProvider, StaticProvider
from minio.error import MinioException
from minio.versioningconfig import VersioningConfig
from sqlalchemy import select

from fedforget import FedforgetError
from fedforget_server.app import prepare
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.settings import Settings
from fedforget_server.core.storage.blobs import Blob, discard, keep
from fedforget_server.core.storage.hashed import write_hashed
from fedforget_server.core.storage.stores import S3Store


@pytest.fixture(autouse=True)
def _only_the_loopback(monkeypatch):
    """Even a fault in the code under test must not reach a real metadata address."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def host(stack):
    return f"127.0.0.1:{stack.ports['minio']}"


@pytest.fixture
def bucket():
    return f"test{secrets.token_hex(4)}"


@pytest.fixture
def url(stack, host, bucket):
    return f"http://fedforget:{stack.secret}@{host}/{bucket}"


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"content")
    return path


def prepared(*settings):
    store = S3Store(*settings)
    store.prepare()
    return store


def names_in(store):
    listed = store.client.list_objects(store.bucket, recursive=True, include_version=True)
    return [item.object_name for item in listed]


def temporary_keys(stack, host, **options):
    root = {"access_key": "fedforget", "secret_key": stack.secret}
    return AssumeRoleProvider(sts_endpoint=f"http://{host}", **root, **options).retrieve()


def in_environment(keys):
    return {
        "AWS_ACCESS_KEY_ID": keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys.secret_key,
        "AWS_SESSION_TOKEN": keys.session_token,
    }


def test_a_secret_may_hold_what_ends_a_urls_host(stack, host, bucket):
    root = StaticProvider("fedforget", stack.secret)
    admin = MinioAdmin(endpoint=host, credentials=root, secure=False)
    admin.user_add(bucket, "wJal/rXU+tn?FE#MI@K7")
    admin.policy_set("readwrite", user=bucket)
    for secret in ("wJal/rXU+tn?FE#MI@K7", "wJal%2FrXU%2Btn%3FFE%23MI%40K7"):
        store = prepared(f"http://{bucket}:{secret}@{host}/{bucket}?region=us-east-1")
        assert store.client.bucket_exists(bucket)


def test_services_that_share_a_bucket_keep_to_their_prefixes(url, file, tmp_path):
    ours, theirs = prepared(f"{url}/teams/ours/"), prepared(f"{url}/theirs")
    ours.client.set_bucket_versioning(ours.bucket, VersioningConfig(ENABLED))
    for store in (ours, ours, theirs):
        store.put("key", file)
    assert names_in(ours) == ["teams/ours/key", "teams/ours/key", "theirs/key"]
    assert ours.local_file("key", tmp_path / "copy").read_bytes() == b"content"
    ours.delete("key")
    assert names_in(ours) == ["theirs/key"]


def test_deleting_a_key_destroys_the_parts_of_its_crashed_upload(stack, url, bucket):
    store, part = prepared(f"{url}/prefix"), secrets.token_bytes(2**18)
    upload_id = store.client._create_multipart_upload(bucket, "prefix/key", {})
    store.client._upload_part(bucket, "prefix/key", part, None, upload_id, 1)

    def is_on_disk():
        files = (stack.folder / "minio/.minio.sys/multipart").rglob("part.1")
        return any(part[:64] in path.read_bytes() for path in files)

    store.delete("ke")
    assert is_on_disk()
    store.delete("key")
    assert not is_on_disk()


def test_object_lock_is_said_at_start_up_and_is_never_erasable(url, bucket, tmp_path, caplog):
    backend = Backend(Settings(home=tmp_path, store_url=url))
    backend.store.client.make_bucket(bucket, object_lock=True)
    prepare(backend)
    assert f'"{bucket}" has Object Lock' in caplog.text
    with pytest.raises(ConflictError, match="has Object Lock"):
        backend.store.check_erasable()
    prepared(f"{url}-unlocked").check_erasable()


def test_a_bucket_that_hides_its_lock_is_not_erasable(stack, host, url, bucket, monkeypatch):
    prepared(url)
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    for name, value in in_environment(temporary_keys(stack, host, policy=policy)).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConflictError, match="GetBucketObjectLockConfiguration"):
        S3Store(f"http://{host}/{bucket}?region=us-east-1", "environment").check_erasable()


@pytest.fixture
def issuer(stack, host):
    """Speaks as EC2's and ECS's metadata services and as STS, with keys that MinIO honours."""
    keys = temporary_keys(stack, host)
    fields = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key}
    fields["Expiration"] = "2999-01-01T00:00:00Z"
    as_json = json.dumps({**fields, "Token": keys.session_token})
    as_xml = "".join(
        f"<{k}>{v}</{k}>" for k, v in {**fields, "SessionToken": keys.session_token}.items()
    )
    result = "AssumeRoleWithWebIdentityResult"
    answers = {
        "/latest/api/token": "session",
        "/latest/meta-data/iam/security-credentials/": "role",
        "/latest/meta-data/iam/security-credentials/role": as_json,
        "/container": as_json,
        "/sts": f"<R><{result}><Credentials>{as_xml}</Credentials></{result}></R>",
    }

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            text = answers.get(self.path.partition("?")[0])
            self.send_response(200 if text else 403)
            self.end_headers()
            self.wfile.write((text or "").encode())

        do_GET = do_PUT = do_POST = answer  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}", keys
        mock.shutdown()


@pytest.mark.parametrize("kind", ["environment", "file", "instance", "container", "web identity"])
def test_keys_come_from_the_source_that_is_named(
    kind, issuer, host, bucket, file, tmp_path, monkeypatch
):
    mock, keys = issuer
    lines = [f"{name.lower()} = {value}" for name, value in in_environment(keys).items()]
    (profile := tmp_path / "profile").write_text("\n".join(["[default]", *lines]))
    source, variables = {
        "environment": ("environment", in_environment(keys)),
        "file": ("file", {"AWS_SHARED_CREDENTIALS_FILE": profile}),
        "instance": ("role", {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{mock}/"}),
        "container": ("role", {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{mock}/container"}),
        "web identity": (
            "role",
            {"AWS_WEB_IDENTITY_TOKEN_FILE": file, "AWS_ENDPOINT_URL_STS": f"{mock}/sts"},
        ),
    }[kind]
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    settings = {"store_url": f"http://{host}/{bucket}", "store_credentials": source}
    store = Backend(Settings(home=tmp_path / "home", **settings)).store
    store.prepare()
    store.put("key", file)
    assert names_in(store) == ["key"]


def test_a_source_that_refuses_is_an_outage_that_shows_no_token(issuer, host, file, monkeypatch):
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(file))
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"{issuer[0]}/refusing")
    with pytest.raises(MinioException, match="role gave no keys") as caught:
        prepared(f"http://{host}/bucket", "role")
    assert "WebIdentityToken" not in str(caught.getrepr(style="native"))


@pytest.mark.parametrize(("keys", "source"), [("", "url"), ("access:hunter2@", "environment")])
def test_keys_come_from_exactly_one_place(keys, source):
    with pytest.raises(FedforgetError, match="must look like") as caught:
        S3Store(f"http://{keys}127.0.0.1:1/bucket", source)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("first_delete", ["works", "fails"])
def test_an_object_that_arrives_after_a_purge_swept_its_row_is_deleted(
    url, tmp_path, monkeypatch, first_delete
):
    backend = Backend(Settings(home=tmp_path, store_url=url))
    prepare(backend)
    store, put, delete = backend.store, backend.store.put, backend.store.delete

    def fail_once(key):
        monkeypatch.setattr(store, "delete", delete)
        raise ConnectionError

    def put_after_a_purge(key, path):
        with backend.write() as db:
            discard(*db.scalars(select(Blob)))
        backend.blobs.sweep()
        put(key, path)
        assert names_in(store) == [key]
        monkeypatch.setattr(store, "delete", fail_once if first_delete == "fails" else delete)

    def upload():
        with backend.blobs.workspace("model") as space:
            blob = space.stage(write_hashed(space.new_file(), [b"content"]))
            with backend.write() as db:
                keep(db, blob)

    monkeypatch.setattr(store, "put", put_after_a_purge)
    with pytest.raises(ConnectionError if first_delete == "fails" else ConflictError):
        upload()
    assert names_in(store) == []
