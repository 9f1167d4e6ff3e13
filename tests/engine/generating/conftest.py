from contextlib import ExitStack
from functools import cache

import pytest

from appliance.engine.native.model import Model
from tests.engine.generating.rig import Rig
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(Model(write_tiny_model(folder / name, name))))


@pytest.fixture
def rig(tiny):
    with ExitStack() as stack:

        def make(architecture="llama", **options):
            made = Rig(tiny(architecture), **options)
            stack.callback(made.close)
            return made

        yield make
