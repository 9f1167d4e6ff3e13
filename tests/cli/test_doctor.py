import socket
import tomllib

import pytest

from appliance.config import Settings
from appliance.network import container
from tests.support.lan import Lan
from tests.support.service import ROOT, Service, wait_until


def profile(name):
    return (ROOT / "firmware-like-config" / f"{name}.toml").read_text()


def findings(service):
    done = service.lmsp("doctor", check=False)
    lines = [line.split(maxsplit=2) for line in done.stdout.splitlines()]
    assert done.returncode == any(verdict == "FAULT" for verdict, _, _ in lines), done.stderr
    return {(verdict, subject): text for verdict, subject, text in lines}


@pytest.mark.slow
def test_a_healthy_box_has_no_fault_and_a_damaged_model_is_named(tmp_path):
    with Service(tmp_path) as service:
        (service.models_dir / "broken.gguf").write_bytes(b"GGUF")
        wait_until(lambda: "broken" in service.owner().get("/lmsp/v1/models").text)
        found = findings(service)
    assert "FAULT" not in dict(found.keys())
    assert {("ok", part) for part in ("state", "key", "network", "service", "GPU")} <= found.keys()
    assert found["warn", "models"].startswith("broken:")


@pytest.mark.slow
def test_each_fault_comes_with_its_fix(tmp_path):
    with Service(tmp_path, scripted=True) as service:
        pass
    service.key_file.write_text("x" * 64)
    service.config_file.write_text(
        f'engine.device = "gpu"\nextra_model_dirs = ["{tmp_path}/absent"]'
    )
    service.env["CUDA_VISIBLE_DEVICES"] = ""
    with socket.create_server(("127.0.0.1", service.port)):
        found = findings(service)
    assert "lmsp restore" in found["FAULT", "key"]
    assert "LMSP_PORT" in found["FAULT", "port"]
    assert 'engine.device = "cpu"' in found["FAULT", "GPU"]
    assert "SELinux" in found["FAULT", "models"]
    assert "lmsp start" in found["warn", "service"]


@pytest.mark.slow
def test_in_lan_mode_the_network_the_announcement_and_the_certificate_are_checked(tmp_path):
    with Lan() as lan:
        box = lan.host(None)
        options = {"config": profile("lan"), "prefix": box.command()}
        with Service(tmp_path, scripted=True, **options) as service:
            assert "multicast" in findings(service)["warn", "announcing"]
            box.set_address("192.168.77.2")
            wait_until(lambda: "Announcing" in service.log)
            found = findings(service)
            service.config_file.write_text("")
            assert "in lan mode" in findings(service)["warn", "network"]
            service.config_file.write_text(profile("lan"))
        assert "FAULT" not in dict(found.keys())
        assert "LMSP Appliance" in found["ok", "announcing"]
        assert "Valid until" in found["ok", "certificate"]
        service.env |= {"LMSP_LAN__CERTIFICATE_FILE": "absent.pem", "LMSP_LAN__KEY_FILE": "key.pem"}
        assert "absent.pem" in findings(service)["FAULT", "certificate"]


@pytest.mark.parametrize(
    ("name", "on_its_own_network", "on_the_hosts"),
    [
        ("loopback", "container-network.toml", None),
        ("lan", "lan.hosts", None),
        ("proxy", None, None),
        ("container-network", None, "in the clear"),
    ],
)
def test_a_profile_is_warned_of_only_on_the_wrong_kind_of_network(
    monkeypatch, name, on_its_own_network, on_the_hosts
):
    settings = Settings.model_validate(tomllib.loads(profile(name)))
    for own, words in (True, on_its_own_network), (False, on_the_hosts):
        monkeypatch.setattr(container, "_in_container_with_own_network", lambda own=own: own)
        hint = container.reachability_hint(settings)
        assert words in hint if words else hint is None
