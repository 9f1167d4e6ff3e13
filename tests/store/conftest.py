import pytest

from appliance.config import Settings


@pytest.fixture
def settings(tmp_path):
    return Settings(state_dir=tmp_path / "state", key_file=tmp_path / "key" / "store.key")
