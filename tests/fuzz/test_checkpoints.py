"""Checkpoints with one file damaged, through the converter."""

import json

import pytest
from hypothesis import given, note

from appliance.engine.convert.checkpoint import Unconvertible
from appliance.engine.inspect.header import header_of
from tests.engine.convert.checkpoints import converted, write_bert, write_llama
from tests.fuzz.damage import CHANCE, cases, damage, mutate


@pytest.fixture(scope="module", params=["sentencepiece-tied", "llama3-rope-sharded-bf16", "bert"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint") / "model"
    if request.param == "bert":
        return write_bert(folder), "bert"
    write_llama(folder, request.param)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    return folder, "llama"


def spoilt(file, chance):
    content = file.read_bytes()
    if chance.random() < 0.2:
        return damage(content, chance, within=4000)
    if file.suffix == ".json":
        return json.dumps(mutate(json.loads(content), chance)).encode()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(mutate(json.loads(content[8:end]), chance)).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


@cases(0.2)
@given(chance=CHANCE)
def test_a_damaged_checkpoint_gives_a_whole_file_or_the_reason_why_not(checkpoint, chance):
    folder, architecture = checkpoint
    file = chance.choice(sorted(folder.rglob("*.*")))
    good, bad = file.read_bytes(), spoilt(file, chance)
    note(f"{file.name}: {bad[:3000]}")
    file.write_bytes(bad)
    try:
        outcome = header_of([converted(folder, architecture, "Q8_0")]).shapes
    except Unconvertible as refusal:
        outcome = len(str(refusal).encode()) < 1000
    finally:
        file.write_bytes(good)
    assert outcome
