"""Damaged requests and model files, on a live service with real workers and tiny models."""

import itertools
import json
import re

import gguf
import pytest
from hypothesis import event, given, note
from hypothesis import strategies as st

from tests.backends.llama.files import listed
from tests.engine.convert.checkpoints import converted, write_bert
from tests.fuzz.bodies import BODIES
from tests.fuzz.damage import CHANCE, cases, damage, mutate, wild_number
from tests.support.lmsp import API
from tests.support.service import Service, wait_until
from tests.support.tiny_models import ARCHITECTURES, write_tiny_model

pytestmark = pytest.mark.slow

CONFIG = """
    memory.limit = "2GB"
    engine.disk_cache = 0
    models.chat = { context = 1024, sampling.max_output_tokens = 2 }
"""
# One worker inspects this many files.
FILES_A_CASE = 8
_numbers = itertools.count()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    tiny = [write_tiny_model(folder / f"{name}.gguf", name) for name in ARCHITECTURES]
    return [*tiny, converted(write_bert(folder / "bert"), "bert")]


@pytest.fixture(scope="module")
def service(tmp_path_factory, models):
    service = Service(tmp_path_factory.mktemp("fuzz"), config=CONFIG)
    (service.models_dir / "chat.gguf").symlink_to(models[0])
    (service.models_dir / "embedder.gguf").symlink_to(models[-1])
    with service:
        yield service
        assert service.process.poll() is None
        assert "internal error" not in service.log


@pytest.fixture(scope="module")
def admin(service):
    return service.device(admin=True)


@pytest.mark.parametrize("path", BODIES)
def test_each_good_body_is_answered(admin, path):
    reply = admin.post(path, json=BODIES[path])
    assert (reply.status_code, '"code"' in reply.text) == (200, False), reply.text


@cases(4)
@given(path=st.sampled_from(list(BODIES)), chance=CHANCE)
def test_a_damaged_request_is_answered_or_blamed_on_its_sender(admin, path, chance):
    body = json.dumps(mutate(BODIES[path], chance)).encode()
    body = damage(body, chance) if chance.random() < 0.1 else body
    note(body)
    reply = admin.post(path, content=body)
    event(reply.status_code)
    assert reply.status_code < 500, reply.text
    # After a stream has begun, only its last event tells.
    assert "internal_error" not in reply.text
    assert "backend_crashed" not in reply.text


def damaged_model(path, chance):
    """Noise rarely gets past the header's checks, so most damage is aimed at one number."""
    content, reader = bytearray(path.read_bytes()), gguf.GGUFReader(path)
    kind = chance.randrange(8)
    if kind < 2:
        return damage(content, chance, within=chance.choice([1000, reader.data_offset, None]))
    if kind == 2:
        tensor = chance.choice(reader.tensors)
        note(f"{path.stem}: the weights of {tensor.name}")
        noise = chance.choice([b"\xff" * 256, chance.randbytes(256)])
        content[tensor.data_offset : tensor.data_offset + 256] = noise
        return content
    fields = [tensor.field for tensor in reader.tensors] if kind == 3 else reader.fields.values()
    field = chance.choice(list(fields))
    index = chance.choice([-1, -1, chance.randrange(len(field.parts))]) % len(field.parts)
    at = field.offset + sum(part.nbytes for part in field.parts[:index])
    width = min(field.parts[index].nbytes, 8)
    content[at : at + width] = number = wild_number(chance, width)
    note(f"{path.stem}: part {index} of {field.name} is {number.hex()}")
    return content


@cases(0.02)
@given(chance=CHANCE)
def test_a_damaged_model_works_or_is_refused_with_a_reason(service, admin, models, chance):
    names = [f"damaged-{next(_numbers)}" for _ in range(FILES_A_CASE)]
    contents = [damaged_model(chance.choice(models), chance) for _ in names]
    for name, content in zip(names, contents, strict=True):
        (service.models_dir / f"{name}.gguf").write_bytes(content)
    wait_until(lambda: listed(admin).keys() >= set(names), "the files to be inspected")
    for path in ("/api/tags", "/v1/models"):
        admin.get(path).raise_for_status()
    for name in names:
        embeds = listed(admin)[name]["capabilities"]["embeddings"]
        path, fields = ("/v1/embeddings", {}) if embeds else (f"{API}/responses", {"logprobs": 1})
        for reply in (
            admin.post("/api/show", json={"model": name}),
            admin.post(f"{API}/models/{name}/load"),
            admin.post(path, json={"model": name, "input": "Hi", "max_output_tokens": 3, **fields}),
        ):
            assert reply.status_code != 500, f"{name}: {reply.text}"
        # JSON has no NaN: one encoder writes it all the same, and another writes null.
        assert not re.search(r'"logprob":null|[\[,](null|NaN)', reply.text), f"{name}: {reply.text}"
        event(reply.json().get("code", reply.status_code))
        admin.delete(f"{API}/models/{name}").raise_for_status()
