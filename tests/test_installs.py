"""Installing as the manual says, into clean environments outside the checkout, with no compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution

import pytest

from tests.support import models
from tests.support.needs import require
from tests.support.service import ROOT, Service, wait_until

pytestmark = pytest.mark.slow

PAGE = ROOT / "appliance" / "api" / "page"
QUESTION = ("chat", "--temperature", "0", "--max-tokens", "9", "What is the capital of France?")
SCRIPT = """
import asyncio, importlib.util
from appliance.client import connect

async def main():
    async with await connect() as client:
        print((await client.device()).name, importlib.util.find_spec("llama_cpp"))

asyncio.run(main())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    """Runs uv with only git and its helpers on the PATH, so that nothing can be compiled."""
    program = shutil.which("uv") or shutil.which("uv", path=ROOT / ".tools" / "bin")
    require(program and shutil.which("git"), "uv and git")
    tools = tmp_path_factory.mktemp("tools")
    for name in ("git", "basename", "sed", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    env = os.environ | {"PATH": str(tools), "UV_PYTHON": sys.executable}
    return lambda *arguments: run(program, *arguments, env=env, cwd=tools)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what git ignores is missing as it is in a clone."""
    folder = tmp_path_factory.mktemp("repository")
    git = "git", f"--git-dir={folder}/.git", "-c", "user.name=Test", "-c", "user.email=t@localhost"
    run("git", "init", folder)
    run(*git, "--work-tree=.", "add", ".", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Test", cwd=folder)
    run(*git, "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(uv, repository, tmp_path_factory):
    """What follows the `@` in a requirement. The wheel is built by way of a source archive."""
    built = tmp_path_factory.mktemp("dist")
    uv("build", repository, "--out-dir", built)
    return {"wheel": next(built.glob("*.whl")).as_uri(), "git": f"git+file://localhost{repository}"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """This environment's llama.cpp as a wheel again, which saves minutes of compiling."""
    installed = distribution("llama-cpp-python")
    wheel = (
        tmp_path_factory.mktemp("llama") / f"llama_cpp_python-{installed.version}-py3-none-any.whl"
    )
    with zipfile.ZipFile(wheel, "w") as archive:
        for file in installed.files:
            if file.parts[0] == "llama_cpp" or file.name in {"METADATA", "RECORD", "WHEEL"}:
                archive.write(file.locate(), file)
    return wheel


def install(uv, folder, *requirements):
    uv("venv", folder)
    uv("pip", "install", "--python", folder, *requirements)
    return folder / "bin"


def outside(home, environment):
    """The options that keep a process from the checkout, its environment and every program."""
    kept = {name: text for name, text in environment.items() if name.startswith("LMSP_")}
    return {"cwd": home, "env": kept | {"HOME": str(home), "PATH": str(home)}}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_box_and_a_laptop_install_pair_and_chat(uv, sources, compiled, tmp_path, source):
    url = sources[source]
    box = install(uv, tmp_path / "box", f"lmsp-appliance[engine] @ {url}", compiled)
    laptop = install(uv, tmp_path / "laptop", f"lmsp-appliance @ {url}")

    service = Service(tmp_path, models=[models.starter()])
    on_box, on_laptop = outside(box.parent, service.env), outside(laptop.parent, {})
    service.env = on_box["env"]
    service.command = (shutil.which("env"), "-C", box.parent, box / "lmsp", "start")
    with service:
        link = wait_until(lambda: service.log.partition("Link: ")[2].partition("\n")[0], "a link")
        run(laptop / "lmsp", "connect", link, "--name", "laptop", **on_laptop)
        wait_until(lambda: service.owner().get("/v1/models").json()["data"], "the model")
        assert "Paris" in run(laptop / "lmsp", *QUESTION, **on_laptop)
        assert run(laptop / "python", "-c", SCRIPT, **on_laptop) == "laptop None\n"
        assert "laptop" in run(box / "lmsp", "devices", **on_box)

        browser = service.http()
        for path in ("/", "/pair", "/help"):
            assert "base.css" in browser.get(path, headers={"Accept": "text/html"}).text
        for file in (PAGE / "static").rglob("*.*"):
            assert browser.get(f"/{file.relative_to(PAGE)}").content == file.read_bytes(), file
