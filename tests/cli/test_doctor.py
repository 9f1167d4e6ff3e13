import socket

import pytest

from tests.support.service import Service, wait_until

pytestmark = pytest.mark.slow


def findings(service):
    done = service.lmsp("doctor", check=False)
    lines = [line.split(maxsplit=2) for line in done.stdout.splitlines()]
    assert done.returncode == any(verdict == "FAULT" for verdict, _, _ in lines), done.stderr
    return {(verdict, subject): text for verdict, subject, text in lines}


def test_a_healthy_box_has_no_fault_and_a_damaged_model_is_named(tmp_path):
    with Service(tmp_path) as service:
        (service.models_dir / "broken.gguf").write_bytes(b"GGUF")
        wait_until(lambda: "broken" in service.owner().get("/lmsp/v1/models").text)
        found = findings(service)
    assert "FAULT" not in dict(found.keys())
    assert {("ok", part) for part in ("state", "key", "network", "service", "GPU")} <= found.keys()
    assert found["warn", "models"].startswith("broken:")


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
