import struct
from contextlib import suppress

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.engine.inspect.header import Faulty, read_header
from tests.engine.convert.checkpoints import converted, write_llama
from tests.fuzz.damage import CHANCE, damage


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return converted(write_llama(tmp_path_factory.mktemp("header") / "model"), quantization="Q8_0")


def test_the_header_reads_as_the_gguf_library_reads_it(path):
    header, reader = read_header(path.read_bytes()), gguf.GGUFReader(path)
    assert header.shapes == {tensor.name: tuple(tensor.shape) for tensor in reader.tensors}
    for key in ("general.architecture", "llama.block_count", "tokenizer.chat_template"):
        assert header.metadata[key] == reader.fields[key].contents()


@given(st.data())
def test_a_file_cut_anywhere_is_incomplete(path, data):
    content = path.read_bytes()
    cut = data.draw(st.integers(0, 12_000) | st.integers(0, len(content) - 32))
    with pytest.raises(Faulty, match="incomplete"):
        read_header(content[:cut])


@given(CHANCE)
def test_damage_raises_nothing_but_a_fault(path, chance):
    with suppress(Faulty):
        assert len(read_header(damage(path.read_bytes(), chance, within=12_000)).shapes) <= 2**16


def test_a_tensor_that_points_past_the_end_is_a_fault(path):
    content = bytearray(path.read_bytes())
    name = b"output_norm.weight"
    struct.pack_into("<Q", content, content.index(name) + len(name) + 4 + 8 + 4, 2**40)
    with pytest.raises(Faulty, match=f"it has {len(content):,} of 1,099,"):
        read_header(bytes(content))


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "byte order"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "too many entries"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**60), "too many tokens"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 9, 1), "unknown type"),
    ],
)
def test_a_foreign_or_lying_file_is_named_for_what_it_is(content, fault):
    with pytest.raises(Faulty, match=fault):
        read_header(content)
