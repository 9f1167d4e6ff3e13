"""scripts/run, both ways."""

import os
import signal
import subprocess

import pytest

from tests.box.newcomer import pair_from, streams_on_both_interfaces
from tests.support import models
from tests.support.container import Container, podman
from tests.support.service import ROOT, Service, free_port, wait_until

pytestmark = pytest.mark.slow

RUN = ROOT / "scripts" / "run"


@pytest.fixture
def box(tmp_path_factory):
    box = Service(tmp_path_factory.mktemp("run"))
    box.command = (RUN,)
    # The environment that these tests run in is set up already, and is not theirs to change.
    (uv := box.folder / "uv").write_text("#!/bin/sh\n")
    uv.chmod(0o755)
    box.env["PATH"] = f"{box.folder}{os.pathsep}{box.env['PATH']}"
    yield box
    box.stop()


def cut_off_from_the_hub(box):
    box.env["LMSP_HUB__URL"] = f"http://127.0.0.1:{free_port()}"


def press_ctrl_c(box):
    os.killpg(box.process.pid, signal.SIGINT)
    assert box.process.wait(30) == 0, box.log


def test_with_a_model_it_fetches_nothing_and_the_printed_request_works(box):
    cut_off_from_the_hub(box)
    (box.models_dir / "mine.gguf").symlink_to(models.starter())
    box.start().pairing_code()
    assert "Fetching" not in box.log
    paste = "\n".join(line for line in box.log.splitlines() if "curl " in line)
    owner = box.owner()
    wait_until(lambda: owner.get("/v1/models").json()["data"], "the file to be inspected")
    assert '"finish_reason"' in subprocess.check_output(["bash", "-c", paste], text=True)
    press_ctrl_c(box)


def test_without_a_hub_it_says_so_and_starts_all_the_same(box):
    cut_off_from_the_hub(box)
    box.start().pairing_code()
    assert box.log.index("Starting without a model") < box.log.index("Pairing code")


def test_in_a_container_it_fetches_the_starter_model_once(box):
    with Container() as container:
        box.command = (RUN, "--container", "--name", container.name)
        box.launch()
        wait_until(lambda: "Pairing code" in box.log or box.process.poll(), "a code", 280)
        assert box.log.index("Fetching") < box.log.index("Pairing code")
        token = pair_from(box.log, box.url)["token"]
        streams_on_both_interfaces(box.url, token)
        press_ctrl_c(box)
        assert podman("container", "exists", container.name, check=False).returncode == 1

        cut_off_from_the_hub(box)
        streams_on_both_interfaces(box.start().url, token)
        assert box.log.count("Fetching") == 1
        press_ctrl_c(box)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["--lna"], "--lan"), (["--gpu", "amd"], "vulkan"), (["--gpu", "cuda"], "need --container")],
)
def test_a_wrong_option_gets_advice(box, arguments, advice):
    done = subprocess.run([RUN, *arguments], env=box.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert advice in done.stderr
