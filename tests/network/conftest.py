import pytest

from tests.support.service import ROOT, Service


@pytest.fixture
def start(lan, tmp_path):
    """Start a service in a host, from a shipped profile and on the usual ports."""

    services = []

    def start(host, profile="lan", **variables):
        env = {f"LMSP_{name.upper()}": str(value) for name, value in variables.items()}
        env |= {"LMSP_CONFIG": str(ROOT / "firmware-like-config" / f"{profile}.toml")}
        service = Service(tmp_path / host.namespace, scripted=True, env=env, prefix=host.command())
        del service.env["LMSP_PORT"]
        services.append(lan.enter_context(service))
        return service

    yield start
    for service in services:
        service.stop()
        assert " ERROR " not in service.log
