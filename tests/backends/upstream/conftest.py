import pytest

from appliance.backends.upstream import watch
from tests.backends.upstream import kit
from tests.backends.upstream.fake import Fake


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(watch, "SHORT_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(watch, "PAUSE_SECONDS", 0.03)
    with Fake() as server:
        yield server


@pytest.fixture
async def backend(fake):
    """Of `fake`, with the model `up/m`."""
    async with kit.upstream(**fake.settings(capabilities=["tools", "embeddings"])) as started:
        await kit.until(started.models)
        yield started
