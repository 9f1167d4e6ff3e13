"""`lmsp start` on the host. What takes a container's first process is in test_container.py."""

import signal
import socket
import subprocess

import psutil
import pytest

from tests.box.processes import ended, running
from tests.support.service import LMSP, Service, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def box(tmp_path_factory):
    box = Service(tmp_path_factory.mktemp("box"))
    box.command = (*LMSP, "start")
    yield box
    box.stop()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_stops_everything_gracefully(box, number):
    family = psutil.Process(box.start().process.pid).children(recursive=True)
    box.process.send_signal(number)
    assert box.process.wait(30) == 0
    assert box.log.splitlines()[-1].endswith("stopped")
    assert all(map(ended, family))


def test_a_service_that_ignores_the_stop_is_killed(box):
    service = running(box.start().process.pid, "serve")
    service.suspend()
    box.stop()
    assert ended(service)


def test_a_crashed_service_is_started_again(box):
    token = box.start().token()
    running(box.process.pid, "serve").kill()
    wait_until(lambda: box.log.count(" serving ") == 2, "the second start")
    with box.http(token) as client:
        assert client.get("/v1/models").status_code == 200
    assert "The service ended. Starting it again." in box.log


def test_a_service_that_keeps_crashing_ends_the_appliance(box):
    box.launch()
    for _ in range(5):
        service = running(box.process.pid, "serve")
        service.kill()
        service.wait(30)
    assert box.process.wait(30) == 1
    assert "Giving up" in box.log.splitlines()[-1]


def test_a_bad_config_is_the_only_line(box):
    box.config_file.write_text("prot = 1")
    assert "'prot'" in box.refused_start()
    assert len(box.log.splitlines()) == 1


def test_a_fault_that_only_the_service_finds_is_not_retried_and_is_the_last_line(box):
    with socket.create_server(("127.0.0.1", box.port)):
        reason = box.refused_start()
    assert str(box.port) in reason
    assert box.log.count(reason) == 1


@pytest.mark.parametrize("victim", ["start", "supervisor.supervisord"])
def test_killing_a_supervising_process_leaves_no_orphan(box, victim):
    entry = psutil.Process(box.start().process.pid)
    family = entry.children(recursive=True)
    running(entry.pid, victim).kill()
    assert box.process.wait(30) != 0
    wait_until(lambda: all(map(ended, family)), "the rest to end")


def test_the_log_may_be_a_socket_and_its_reader_may_leave(box):
    journal, output = socket.socketpair()
    with journal, output, journal.makefile() as lines:
        box.process = subprocess.Popen(box.command, env=box.env, stdout=output, stderr=output)
        output.close()
        assert any(" serving " in line for line in lines)
    with box.device() as client:
        assert client.get("/v1/models").status_code == 200
