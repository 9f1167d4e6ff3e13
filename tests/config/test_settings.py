import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings

from appliance.config import load_settings
from appliance.protocol.errors import Fatal
from tests.fuzz.damage import CHANCE, damage

CLEAN = """name = "Grenier é"
port = 1234
models.a = { kv_type = "q8_0", sampling = { temperature = 0.25, top_k = 40 } }
[lan]
enabled = true
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LMSP_")]:
        monkeypatch.delenv(name)

    def load(content, **variables):
        path = tmp_path / "lmsp.toml"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        for name, value in {"LMSP_CONFIG": str(path), **variables}.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1234", '"1234"').replace("true", '"true"'),
        CLEAN.replace("0.25", '"0.25"').replace("40", '"40"'),
        CLEAN.replace("q8_0", "Q8_0"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("port", "Port").replace("lan", "LAN"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "variables", "named"),
    [
        (
            "[lan]\nenable = true",
            {},
            "lan: unknown key 'enable'; the nearest known one is 'enabled'",
        ),
        ("prot = 1", {}, "nearest known one is 'port'"),
        ("[models.a.sampling]\ntemprature = 1", {}, "nearest known one is 'temperature'"),
        ("port = 1\nPort = 2", {}, "twice"),
        ("port = 99999", {}, "port"),
        ("port = \n", {}, "line 1"),
        (CLEAN.encode("cp1252"), {}, "UTF-8"),
        ("memory.idle_minutes = false", {}, "idle_minutes: it is no switch"),
        ("[models.llama3.2]\npin = true", {}, "needs quotes"),
        ("", {"LMSP_STATE_DIR": ""}, "state_dir: it is empty"),
        ('key_file = "~nobody-at-all/key"', {}, "no home folder"),
        ("limits.body = 0", {}, "limits.body"),
        (None, {}, "No such file"),
        ("", {"LMSP_LAN__ENABLE": "1"}, "nearest known one is 'enabled'"),
        ("", {"LMSP_LAN_ENABLED": "1"}, "unknown key 'lan_enabled'"),
        ("", {"LMSP_MODELS": "nonsense"}, "JSON"),
    ],
)
def test_a_fault_stops_the_start_and_is_named(load, content, variables, named):
    with pytest.raises(Fatal, match=named):
        load(content, **variables)


@given(chance=CHANCE)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_damaged_file_is_read_or_stops_the_start_with_a_reason(load, chance):
    try:
        outcome = load(damage(CLEAN.encode(), chance)).name
    except Fatal as fault:
        outcome = "lmsp.toml" in str(fault)
    assert outcome


def test_a_folder_in_the_files_place_is_named(load, tmp_path):
    (tmp_path / "lmsp.toml").mkdir()
    with pytest.raises(Fatal, match="is a folder"):
        load(None)


def test_variables_win_over_the_file_and_the_file_over_an_images_defaults(load, tmp_path):
    defaults = tmp_path / "defaults.toml"
    defaults.write_text('state_dir = "/state"\nname = "image"\nengine.device = "gpu"')
    settings = load(
        CLEAN.replace("lan", "LAN"),
        LMSP_DEFAULTS=str(defaults),
        LMSP_PORT="99",
        LMSP_LAN__PORT="100",
        LMSP_ENGINE__THREADS="3",
        LMSP_MODELS__A__SAMPLING__TOP_K="7",
        LMSP_PULL="a/b, c/d",
        LMSP_PRELOAD='["a/b"]',
    )
    assert (settings.state_dir, settings.name, settings.port) == (Path("/state"), "Grenier é", 99)
    assert (settings.lan.enabled, settings.lan.port) == (True, 100)
    assert (settings.engine.device, settings.engine.threads) == ("gpu", 3)
    assert settings.models["a"].sampling.top_k == 7
    assert (settings.pull, settings.preload) == (["a/b", "c/d"], ["a/b"])
