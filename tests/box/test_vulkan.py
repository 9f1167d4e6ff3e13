"""The Vulkan image with no GPU passed in. Mesa's software driver stands in for one."""

import json

import pytest

from tests.box.newcomer import streams_on_both_interfaces
from tests.support import models
from tests.support.container import Container, is_built

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture(autouse=True)
def _built():
    """CI has no time to compile this variant, so these skip there too."""
    if not is_built("vulkan"):
        pytest.skip("needs the image that `scripts/build-image vulkan` builds")


def test_without_a_gpu_it_refuses_and_names_the_cause():
    with Container(variant="vulkan") as box:
        assert "No GPU is visible" in box.refused_start()


def test_the_config_may_choose_the_processor(tmp_path):
    (config := tmp_path / "lmsp.toml").write_text('engine.device = "cpu"')
    with Container(f"--volume={config}:/etc/lmsp/lmsp.toml:ro,z", variant="vulkan") as box:
        box.start().add_model(models.starter())
        streams_on_both_interfaces(box.url, box.run("lmsp", "token", "test"))


def test_a_sandboxed_worker_answers_from_the_software_driver():
    # llama.cpp uses a software device only when it is named.
    with Container("--env=GGML_VK_VISIBLE_DEVICES=0", variant="vulkan") as box:
        box.start().add_model(models.starter())
        streams_on_both_interfaces(box.url, box.run("lmsp", "token", "test"))
        [model] = json.loads(box.run("lmsp", "models", "--json"))
        assert "llvmpipe" in model["placement"]["device"]
        assert model["placement"]["gpu_layers"] == model["placement"]["layers"]
        assert "landlock, seccomp" in box.run("lmsp", "status")
