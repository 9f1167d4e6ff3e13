import gc
import os
import sys

import pytest
from hypothesis import settings

from tests.support import models
from tests.support.lan import Lan
from tests.support.service import Service

# The tests start Python dozens of times. With no bytecode kept, each start compiles the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=2000, print_blob=True
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The quick tests share out the cores, a file at a time. A slow test needs them all."""
    all_quick = config.option.markexpr == "not slow" and not config.option.file_or_dir
    is_worker = hasattr(config, "workerinput")
    if all_quick and not is_worker and config.getoption("numprocesses", 0) is None:
        vars(config.option).update(numprocesses="logical", maxprocesses=4, dist="loadfile")
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes half a million objects that last. No garbage collection need walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def lan():
    with Lan() as lan:
        yield lan


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A shared service on the scripted backend, with a keep-alive after 0.5 s of silence."""
    folder = tmp_path_factory.mktemp("scripted")
    with Service(folder, scripted=True, env={"SCRIPTED_HEARTBEAT": "0.5"}) as service:
        yield service


@pytest.fixture(scope="session")
def live(tmp_path_factory):
    """A shared service with the real models `chat` and `embedder`."""
    chat, embedder = models.starter(), models.embedder()
    config = f"""
        models."{chat.stem}".aliases = ["chat"]
        models."{embedder.stem}".aliases = ["embedder"]
    """
    with Service(
        tmp_path_factory.mktemp("live"), models=(chat, embedder), config=config
    ) as service:
        yield service
