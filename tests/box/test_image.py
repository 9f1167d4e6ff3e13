"""What the image holds, and what it does not."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from appliance import __version__
from tests.support import models
from tests.support.container import current_image, in_image, podman
from tests.support.needs import require
from tests.support.service import ROOT

pytestmark = pytest.mark.slow

TOOLS = Path(sys.executable).parent


def test_the_containerfile_is_clean_under_hadolint():
    subprocess.run([TOOLS / "hadolint", ROOT / "Containerfile"], check=True)


def test_the_shell_scripts_are_clean_under_shellcheck():
    files = [path for path in (ROOT / "scripts").rglob("*") if path.is_file()]
    scripts = [path for path in files if b"bash" in path.read_bytes().partition(b"\n")[0]]
    subprocess.run([TOOLS / "shellcheck", "-x", ".ci/run", *scripts], cwd=ROOT, check=True)


def test_it_is_small_labelled_and_declares_no_volume():
    [image] = json.loads(podman("image", "inspect", current_image()).stdout)
    assert image["Size"] <= 400_000_000
    assert image["Labels"]["org.opencontainers.image.version"] == __version__
    assert not image["Config"].get("Volumes")


def test_it_holds_no_compiler_installer_or_setuid_file():
    listing = in_image("find", "/", "-xdev", "-printf", "%y %m %p\\n", options=["--user=0"]).stdout
    entries = [line.split(" ", 2) for line in listing.splitlines()]
    files = [(int(mode, 8), Path(path)) for kind, mode, path in entries if kind == "f"]
    programs = {path.name for mode, path in files if mode & 0o111}
    assert "lmsp" in programs
    assert not programs & {"apt", "apt-get", "dpkg", "pip", "pip3", "uv", "cc1", "cmake", "make"}
    assert [path for _, path in files if {"pip", "ensurepip"} & set(path.parts)] == []
    assert [path for mode, path in files if mode & 0o6000] == []


# llama.cpp's own loader and one decoding step, outside the sandbox, which qemu cannot emulate.
STEP = """
import llama_cpp as llama, numpy
from appliance.engine.native import library
library.start()
model = llama.llama_model_load_from_file(b"/model.gguf", llama.llama_model_default_params())
settings = llama.llama_context_default_params()
settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, 1, 1
context = llama.llama_init_from_model(model, settings)
vocabulary, tokens = llama.llama_model_get_vocab(model), (llama.llama_token * 8)()
count = llama.llama_tokenize(vocabulary, b"1, 2,", 5, tokens, 8, False, False)
assert llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)) == 0
logits = llama.llama_get_logits_ith(context, -1)
logits = numpy.ctypeslib.as_array(logits, (llama.llama_vocab_n_tokens(vocabulary),))
print(logits.argmax(), *{line.split("-")[-1].strip() for line in open("/proc/self/maps") if "ggml-cpu" in line})
"""  # noqa: E501


def test_it_computes_the_same_on_a_processor_without_avx():
    require(platform.machine() == "x86_64", "an x86-64 processor")
    qemu = shutil.which("qemu-x86_64-static")
    require(qemu, "qemu-x86_64-static (qemu-user-static)")
    options = [f"--volume={qemu}:/qemu:ro", f"--volume={models.starter()}:/model.gguf:ro"]
    options.append("--security-opt=label=disable")
    step = ("/opt/lmsp/bin/python", "-c", STEP)
    token, module = in_image(*step, options=options).stdout.split()
    assert module != "sse42.so"
    old = in_image("/qemu", "-cpu", "Nehalem", *step, options=options)
    assert old.stdout.split() == [token, "sse42.so"]
