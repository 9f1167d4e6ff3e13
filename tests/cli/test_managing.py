"""The commands that run a box, on it and from afar."""

import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from appliance.cli.output import safe_line
from appliance.protocol.pairing import PairingLink
from tests.support.laptop import link_of


def test_help_loads_no_library_that_only_a_command_needs():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "appliance.cli", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pydantic", "httpx2", "rich", "asyncio", "zeroconf", "cryptography"}


def test_the_laptops_commands_need_neither_the_engine_nor_unix():
    absent = ["llama_cpp", "numpy", "gguf", "PIL", "uvloop", "resource", "supervisor", "quart"]
    modules = ["app", "bridging", "conversation"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    program += "".join(f"import appliance.cli.{module}\n" for module in modules)
    program += "import appliance.client.mdns, appliance.network.qr"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""


def test_faults_are_one_line_with_their_own_status(lmsp, tmp_path):
    stopped = lmsp("models", status=1)
    assert (stopped.out, stopped.err.count("\n")) == ("", 1)
    assert f"{tmp_path}/no-state/run/admin.sock" in stopped.err
    assert "port" in lmsp("models", env={"LMSP_PORT": "many"}, status=78).err


def test_a_token_is_printed_alone_and_works_until_revoked(lmsp, scripted):
    [token] = lmsp("token", "Kitchen Tablet", on=scripted).out.splitlines()
    http = scripted.http(token)
    assert http.get("/lmsp/v1/devices/self").json()["role"] == "user"
    assert "Kitchen Tablet" in lmsp("devices", on=scripted).out
    lmsp("revoke", "kitchen tablet", on=scripted)
    assert http.get("/lmsp/v1/devices/self").status_code == 401
    assert "No device is called" in lmsp("revoke", "kitchen tablet", on=scripted, status=1).err


def test_revoke_takes_no_guess_and_an_id_outranks_a_name(lmsp, scripted):
    twins = [scripted.http(scripted.token("twin")) for _ in range(2)]
    ids = [twin.get("/lmsp/v1/devices/self").json()["id"] for twin in twins]
    assert ", ".join(ids) in lmsp("revoke", "twin", on=scripted, status=1).err
    namesake = scripted.http(scripted.token(ids[0]))
    lmsp("revoke", ids[0], on=scripted)
    statuses = [http.get("/lmsp/v1/devices/self").status_code for http in (*twins, namesake)]
    assert statuses == [401, 200, 200]


@pytest.mark.parametrize("name", ["", "x" * 201, "\udcff"])
def test_a_bad_name_is_refused_in_one_line(lmsp, scripted, name):
    assert "name" in lmsp("token", name, on=scripted, status=1).err


def test_a_devices_name_stays_text(lmsp, scripted):
    name = "\x1b]0;x\x07[red]:smile:\n\x9b2J"
    scripted.token(name)
    assert "�]0;x�[red]:smile: �2J" in lmsp("devices", on=scripted).out
    listed = lmsp("devices", "--json", on=scripted).out
    assert listed.isascii()
    assert json.loads(listed)[-1]["name"] == name


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(max_codepoint=0xA0)))
def test_no_control_character_is_left_in_a_line(text):
    assert safe_line(text).replace("\xa0", "").isprintable()


@pytest.mark.parametrize(("flags", "role"), [((), "user"), (("--admin",), "admin")])
def test_pair_gives_a_code_for_the_role(lmsp, scripted, flags, role):
    shown = json.loads(lmsp("pair", "--json", *flags, on=scripted).out)
    assert shown.keys() == {"code", "link", "expires_at"}
    assert PairingLink.parse(shown["link"]).code == shown["code"]
    paired = scripted.http().post("/lmsp/v1/pair", json={"code": shown["code"], "device_name": "a"})
    assert paired.json()["device"]["role"] == role


def test_a_model_is_pulled_loaded_unloaded_and_deleted(lmsp, scripted):
    name = "Owner/From-CLI:Q4"
    pulled = lmsp("pull", name, on=scripted)
    assert pulled.out == "Pulled from-cli:q4.\n"
    assert "downloading 100%" in pulled.err
    assert "loaded on CPU" in lmsp("load", name, on=scripted).out
    assert "from-cli:q4" in lmsp("status", on=scripted).out
    lmsp("unload", name, on=scripted)
    [row] = [line for line in lmsp("models", on=scripted).out.splitlines() if "from-cli" in line]
    assert row.split() == ["from-cli:q4", "available", "1.0", "kB", "131072", "chat"]
    lmsp("rm", name, on=scripted)
    assert "from-cli" not in lmsp("models", "--json", on=scripted).out


def test_a_failed_pull_gives_the_reason(lmsp, scripted):
    failed = lmsp("pull", "owner/missing", on=scripted, status=1)
    assert failed.err.endswith("The hub has no such repository.\n")


def test_an_admin_manages_from_afar_by_token_or_by_pairing(lmsp, scripted):
    afar = {"LMSP_URL": scripted.url, "LMSP_TOKEN": scripted.token("far admin", admin=True)}
    assert "far admin" in lmsp("devices", env=afar).out
    assert "admin" in lmsp("devices", env=afar | {"LMSP_TOKEN": scripted.token()}, status=1).err
    assert "spaces" in lmsp("devices", env=afar | {"LMSP_TOKEN": "a\nb"}, status=1).err
    lmsp("connect", link_of(scripted, "admin"))
    assert json.loads(lmsp("status", "--json").out)["devices"] >= 3
