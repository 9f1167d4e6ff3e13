"""The GPU images with no GPU passed in. For Vulkan, Mesa's software driver stands in for one."""

import json
from pathlib import Path

import pytest

from tests.box.newcomer import streams_on_both_interfaces
from tests.box.processes import running
from tests.support import models
from tests.support.container import Container, is_built

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture(params=["vulkan", "cuda"])
def variant(request):
    """CI has no time to compile these, so they skip there too."""
    if not is_built(request.param):
        pytest.skip(f"needs the image that `scripts/build-image {request.param}` builds")
    return request.param


def answering(box):
    """Returns the model's placement."""
    box.start().add_model(models.starter())
    streams_on_both_interfaces(box.url, box.run("lmsp", "token", "test"))
    [model] = json.loads(box.run("lmsp", "models", "--json"))
    return model["placement"]


def test_without_a_gpu_it_refuses_and_names_the_cause(variant):
    with Container(variant=variant) as box:
        assert "No GPU is visible" in box.refused_start()


def test_the_config_may_choose_the_processor_and_then_no_driver_is_loaded(variant, tmp_path):
    (config := tmp_path / "lmsp.toml").write_text('engine.device = "cpu"')
    with Container(f"--volume={config}:/etc/lmsp/lmsp.toml:ro,z", variant=variant) as box:
        placement = answering(box)
        worker = running(box.state["Pid"], "appliance.engine")
        mapped = Path(f"/proc/{worker.pid}/maps").read_text()
        assert "libggml-cpu" in mapped
        assert f"libggml-{variant}" not in mapped
        assert worker.memory_info().rss < placement["memory"]


@pytest.mark.parametrize("variant", ["cuda"], indirect=True)
def test_the_cuda_module_lacks_no_library_but_the_drivers(variant):
    with Container("--env=LMSP_ENGINE__DEVICE=cpu", variant=variant) as box:
        # llama.cpp has loaded its own libraries by the time that it loads the module.
        loaded = "LD_PRELOAD=/usr/local/lib/llama/libggml-base.so"
        listing = box.start().run("env", loaded, "ldd", "/usr/local/lib/llama/gpu/libggml-cuda.so")
    missing = {line.split()[0] for line in listing.splitlines() if "not found" in line}
    assert missing == {"libcuda.so.1"}


@pytest.mark.parametrize("variant", ["vulkan"], indirect=True)
def test_a_sandboxed_worker_answers_from_the_software_driver(variant):
    # llama.cpp uses a software device only when it is named.
    with Container("--env=GGML_VK_VISIBLE_DEVICES=0", variant=variant) as box:
        placement = answering(box)
        assert "llvmpipe" in placement["device"]
        assert placement["gpu_layers"] == placement["layers"]
        assert "landlock, seccomp" in box.run("lmsp", "status")
