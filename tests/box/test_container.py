"""The running container."""

import json
import os
import pwd
import secrets
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.box.newcomer import QUESTION, pair_from, streams_on_both_interfaces
from tests.box.processes import ended, running
from tests.support import models
from tests.support.container import PODMAN, VOLUMES, Container, current_image, podman
from tests.support.lan import Lan
from tests.support.needs import require
from tests.support.qr import scan
from tests.support.service import LMSP, ROOT, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def box():
    """Paired from its log, with a model that has answered."""
    with Container() as box:
        box.paired = pair_from(started_with_a_model(box), box.url)
        box.token = box.paired["token"]
        streams_on_both_interfaces(box.url, box.token)
        yield box


@pytest.fixture
def rootless_podman():
    """The command of an ordinary user's Podman that holds the image."""
    if os.geteuid() != 0:
        yield (PODMAN,)
        return
    user = "lmsp-rootless"
    require(user in {entry.pw_name for entry in pwd.getpwall()}, f"the user {user} (see .ci/run)")
    home = Path(f"~{user}").expanduser()
    program = ("runuser", "-u", user, "--", "env", "-i", f"--chdir={home}", f"HOME={home}")
    program += ("PATH=/usr/bin:/usr/sbin", "podman", "--runtime=runc", "--log-level=error")
    with subprocess.Popen([PODMAN, "save", "-q", current_image()], stdout=subprocess.PIPE) as image:
        podman("load", program=program, stdin=image.stdout)
    yield program
    # A container's clean-up may still be writing to the folders that the reset removes.
    reset = ("system", "reset", "--force")
    wait_until(lambda: podman(*reset, program=program, check=False).returncode == 0, "a reset")


def started_with_a_model(box):
    """Returns the log, once it shows a code."""
    box.start().add_model(models.starter())
    wait_until(lambda: "Pairing code" in box.log, "a code")
    wait_until(lambda: "chat" in box.run("lmsp", "models"), "the file to be inspected")
    return box.log


def family(box):
    first = psutil.Process(box.state["Pid"])
    return [first, *first.children(recursive=True)]


def healthy(box):
    return podman("healthcheck", "run", box.name, check=False).returncode == 0


def test_no_process_has_root_or_a_capability_and_the_root_is_read_only(box):
    for process in family(box):
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert "CapBnd:\t0000000000000000" in status
        assert "NoNewPrivs:\t1" in status
    assert box.run("stat", "--format=%u", "/proc/1") == "10001"
    assert box.run("findmnt", "--noheadings", "--output=OPTIONS", "/").startswith("ro,")


def test_the_worker_is_sandboxed_in_the_container(box):
    streams_on_both_interfaces(box.url, box.token)
    status = box.run("lmsp", "status")
    assert "landlock" in status
    assert "seccomp" in status


def test_in_the_container_it_is_the_sandbox_that_refuses_each_attempt(box):
    for name in ("stage.py", "worker.py"):
        source = (ROOT / "tests" / "engine" / "confinement" / name).read_text()
        box.podman("exec", "--interactive", box.name, "tee", f"/tmp/{name}", input=source)
    free, cpu, gpu = (
        json.loads(box.run("python", "/tmp/stage.py", mode)) for mode in ("free", "cpu", "gpu")
    )
    assert all(free["worked"].values())
    for confined in (cpu, gpu):
        assert confined["failed"] == []
        assert [name for name, worked in confined["worked"].items() if worked] == []


def test_the_owner_sees_requests_refusals_and_metrics_and_the_doctor_finds_no_fault(box):
    visitor = box.run("lmsp", "token", "visitor")
    with box.http(visitor) as client:
        assert "lmsp_first_token_seconds_count" in client.get("/metrics").text
        box.run("lmsp", "revoke", "visitor")
        assert client.get("/metrics").status_code == 401
    lines = ("/v1/chat/completions", "AUDIT paired", "AUDIT revoked", "AUDIT token refused")
    wait_until(lambda: all(line in box.log for line in lines), "a line for each")
    assert visitor not in box.log
    assert "Running at" in box.run("lmsp", "doctor")


def test_an_orphan_is_reaped(box):
    orphan = box.run("sh", "-c", "sleep 0.2 >/dev/null 2>&1 & echo $!")
    wait_until(lambda: orphan not in box.run("ls", "/proc").split(), "the orphan to be reaped", 10)


def test_a_new_container_keeps_the_id_the_tokens_and_the_models(box):
    podman("stop", box.name)
    assert box.state["ExitCode"] == 0
    box.start()
    assert box.paired["service_id"] in box.log
    assert "Pairing code" not in box.log
    streams_on_both_interfaces(box.url, box.token)


def test_a_hung_service_is_unhealthy_and_is_replaced_with_its_workers(box):
    streams_on_both_interfaces(box.url, box.token)
    assert healthy(box)
    service = running(box.state["Pid"], "serve")
    workers = service.children(recursive=True)
    assert workers
    service.suspend()
    assert not healthy(box)
    wait_until(lambda: ended(service), "the watchdog", 150)
    wait_until(lambda: healthy(box), "the new service")
    assert "has not answered" in box.log
    assert not any(worker.is_running() for worker in workers)
    streams_on_both_interfaces(box.url, box.token)


def test_a_bad_config_ends_the_container_with_the_reason(tmp_path):
    (config := tmp_path / "lmsp.toml").write_text("[lan]\nenabeld = true\n")
    with Container(f"--volume={config}:/etc/lmsp/lmsp.toml:ro,z") as box:
        assert "'enabeld'; the nearest known one is 'enabled'" in box.refused_start()


def test_a_taken_port_ends_the_container_with_the_reason():
    with Container() as box, socket.create_server(("127.0.0.1", box.port)):
        assert str(box.port) in box.refused_start()


@pytest.mark.parametrize("place", ["--read-only=false", "--env=LMSP_KEY_FILE=/tmp/store.key"])
def test_a_first_start_makes_no_key_that_would_vanish(place):
    with Container(place, without=["lmsp-key"]) as box:
        assert "would vanish" in box.refused_start()


def test_the_key_may_be_a_podman_secret():
    name = f"lmsp-test-{secrets.token_hex(4)}"
    podman("secret", "create", name, "-", input=secrets.token_hex(32))
    secret = f"--secret={name},target=/var/lib/lmsp/key/store.key,uid=10001,mode=0400"
    try:
        with Container(secret, without=["lmsp-key"]) as box:
            token = box.start().run("lmsp", "token", "test")
            with box.start().http(token) as client:
                assert client.get("/v1/models").status_code == 200
            box.options.remove(secret)
            assert "is missing" in box.refused_start()
    finally:
        podman("secret", "rm", name)


def test_the_owners_folders_work_by_the_option_that_the_refusal_names(tmp_path):
    for name in VOLUMES:
        (tmp_path / name).mkdir()
    mounts = [f"--volume={tmp_path / name}:/var/lib/lmsp/{name}:Z" for name in VOLUMES]
    with Container(*mounts, without=["--volume"]) as box:
        assert ":U" in box.refused_start()
    with Container(*(f"{mount},U" for mount in mounts), without=["--volume"]) as box:
        assert "store.key" in box.start().run("ls", "/var/lib/lmsp/key")


def test_a_json_log_is_json_throughout_a_crash():
    with Container("--env=LMSP_LOG_FORMAT=json") as box:
        box.launch()
        wait_until(lambda: '"serving"' in box.log, "the service")
        running(box.state["Pid"], "serve").kill()
        wait_until(lambda: "Starting it again" in box.log, "the watchdog")
        assert all(json.loads(line)["message"] for line in box.log.splitlines())


def test_it_runs_under_rootless_podman(rootless_podman):
    with Container(program=rootless_podman) as box:
        token = pair_from(started_with_a_model(box), box.url)["token"]
        streams_on_both_interfaces(box.url, token)
        assert psutil.Process(box.state["Pid"]).parent().uids().real != 0


def test_with_the_lan_profile_a_second_host_scans_the_log_pairs_and_chats(tmp_path):
    profile = ROOT / "firmware-like-config" / "lan.toml"
    with Lan() as lan:
        host, laptop = lan.host("192.168.77.2"), lan.host("192.168.77.3")
        options = (f"--network=ns:{host.path}", f"--volume={profile}:/etc/lmsp/lmsp.toml:ro,z")
        with Container(*options, without=["--network"]) as box:
            link = scan(started_with_a_model(box), dark_terminal=True)[-1]
            assert link.startswith("https://192.168.77.2:")
            home = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
            connected = laptop.run(*LMSP, "connect", link, env=home)
            assert connected.returncode == 0, connected.stderr
            chat = laptop.run(
                *LMSP, "chat", "--temperature=0", "--max-tokens=12", input=QUESTION, env=home
            )
            assert "Paris" in chat.stdout, chat.stderr
