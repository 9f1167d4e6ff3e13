"""`[[upstreams]]`, its key and its authority."""

import ssl
import tomllib

import pytest
from cryptography.hazmat.primitives import serialization
from pydantic import ValidationError

from appliance.backends.upstream import upstream_backends
from appliance.config import Settings
from appliance.network import issuing
from appliance.protocol.base import now
from appliance.protocol.errors import Fatal
from tests.backends.upstream.fake import Fake
from tests.backends.upstream.kit import answer, until, upstream
from tests.support.service import ROOT

GOOD = {"name": "up", "kind": "ollama", "url": "http://127.0.0.1:1"}
PEM = serialization.Encoding.PEM


@pytest.mark.parametrize(
    ("upstreams", "words"),
    [
        ([GOOD | {"url": "127.0.0.1:11434"}], "give an address like"),
        ([GOOD | {"url": "http://127.0.0.1:99999"}], "out of range"),
        ([GOOD | {"url": "http://me:secret@127.0.0.1"}], "key_file"),
        ([GOOD | {"url": "http://127.0.0.1/?key=secret"}], "key_file"),
        ([GOOD | {"name": "a/b"}], "name"),
        ([GOOD | {"name": "Local"}], "is taken"),
        ([GOOD, GOOD | {"name": "UP"}], "is taken"),
        ([GOOD | {"key": "secret"}], "unknown key"),
        ([GOOD | {"authority_file": "a.pem"}], "https"),
        ([GOOD | {"capabilities": ["tools"]}], "leave capabilities out"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(upstreams, words):
    with pytest.raises(ValidationError, match=words):
        Settings(upstreams=upstreams)


@pytest.mark.parametrize("content", [None, b"", b"secret\nX-Other: 1", b"\xff\xfesecret"])
@pytest.mark.parametrize("key", ["key_file", "authority_file"])
def test_a_file_that_cannot_be_used_stops_the_start_and_is_not_shown(tmp_path, key, content):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    table = GOOD | {"url": "https://127.0.0.1:1", key: tmp_path / "file"}
    with pytest.raises(Fatal, match=f"{key} of the upstream up") as raised:
        upstream_backends(Settings(upstreams=[table]).upstreams)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


async def test_over_tls_the_key_goes_only_to_a_server_that_the_authority_vouches_for(tmp_path):
    authority_key, key = issuing.new_key(), issuing.new_key()
    for name, signer in {"right": authority_key, "wrong": issuing.new_key()}.items():
        (tmp_path / name).write_bytes(issuing.issue_authority(signer, "t", []).public_bytes(PEM))
    leaf = issuing.issue_leaf(key, authority_key, "t", ["127.0.0.1"], now()).public_bytes(PEM)
    private = key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "server").write_bytes(leaf + private)
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server")
    with Fake(tls) as fake:
        settings = fake.settings(key_file=tmp_path / "key")
        async with upstream(**settings, authority_file=tmp_path / "wrong") as backend:
            await until(lambda: "not trusted" in backend.status()["fault"])
        assert fake.requests == []
        async with upstream(**settings, authority_file=tmp_path / "right") as backend:
            await until(backend.models)
            for _ in range(2):
                await answer(backend, "up/m")
    first, second = fake.asked()
    assert first.headers["Authorization"] == "Bearer sesame"
    assert first.peer == second.peer, "one handshake serves both"


def test_the_profile_has_one_upstream_of_each_kind():
    profile = tomllib.loads((ROOT / "firmware-like-config" / "upstreams.toml").read_text())
    backends = upstream_backends(Settings.model_validate(profile).upstreams)
    assert [backend.status()["upstream"] for backend in backends.values()] == ["ollama", "openai"]
