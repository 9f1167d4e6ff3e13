"""The options of scripts/lib/llama.cmake take effect. A compiler may ignore them without a word."""

import base64
import platform
import re
import shutil
import subprocess
from pathlib import Path

import llama_cpp
import pytest

from tests.support.container import in_image
from tests.support.needs import require

pytestmark = pytest.mark.slow


def from_the_environment(_):
    library = Path(llama_cpp.__file__).parent / "lib" / "libggml-cpu.so"
    require(b"clang version" not in library.read_bytes(), "llama.cpp as GCC compiles it")
    return library


def from_the_image(folder):
    module = "/usr/local/lib/llama/libggml-cpu-haswell.so"
    library = folder / "module.so"
    library.write_bytes(base64.b64decode(in_image("base64", module).stdout))
    return library


@pytest.mark.parametrize("find", [from_the_environment, from_the_image])
def test_the_kernels_prefetch_their_weights(find, tmp_path):
    require(platform.machine() == "x86_64", "an x86-64 processor")
    require(shutil.which("objdump"), "objdump (binutils)")
    code = subprocess.check_output(["objdump", "-d", find(tmp_path)], text=True)
    named = dict(re.findall(r"<(\w+)[^>\n]*>:\n(.*?)\n\n", code, re.DOTALL))
    for name in ("ggml_vec_dot_q8_0_q8_0", "ggml_gemv_q4_K_8x8_q8_K", "ggml_vec_dot_f16_f32"):
        assert "prefetcht0" in named[name], name
    # The matrix kernel has no name in the library. It alone divides to find a tile of bytes.
    tiles = [each for each in code.split("\tret") if "idiv" in each and "vpsignb" in each]
    assert any(each.count("prefetcht0") >= 4 for each in tiles)
