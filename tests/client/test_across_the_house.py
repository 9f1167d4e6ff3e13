"""The whole story of LAN mode, with the real commands on a LAN of network namespaces."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from appliance.protocol.description import DEFAULT_PORT
from tests.support import models, qr
from tests.support.lan import Lan
from tests.support.needs import require
from tests.support.scripted import counted, script
from tests.support.service import LMSP, ROOT, Service, wait_until

pytestmark = pytest.mark.slow

PROFILE = ROOT / "firmware-like-config" / "lan.toml"


class Laptop:
    def __init__(self, host, home):
        self.host = host
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home)}

    def run(self, *command, **options):
        done = self.host.run(*command, env=self.env, **{"input": ""} | options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def spawn(self, *arguments):
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        return self.host.spawn(*LMSP, *arguments, env=self.env, stdin=subprocess.DEVNULL, **pipes)

    @contextmanager
    def in_mid_answer(self):
        chat = self.spawn("chat", script({"count": 200}, pause=0.02))
        begun = os.read(chat.stdout.fileno(), 10)
        yield
        rest, notes = chat.communicate(timeout=120)
        assert ((begun + rest).decode(), chat.returncode) == (counted(200) + "\n", 0)
        assert b"Waiting for it" in notes

    def discover(self, *arguments):
        return json.loads(self.run(*LMSP, "discover", "--json", "--timeout", "2", *arguments))


@pytest.fixture
def house(tmp_path):
    with Lan() as lan:
        box = lan.host("192.168.77.2")

        def appliance(config, **options):
            env = {"LMSP_PORT": str(DEFAULT_PORT)}
            return Service(
                tmp_path / "box", config=config, env=env, prefix=box.command(), **options
            )

        laptop = Laptop(lan.host("192.168.77.3"), tmp_path / "laptop")
        yield SimpleNamespace(lan=lan, box=box, laptop=laptop, appliance=appliance)


def test_a_box_is_hidden_then_found_paired_and_used_by_ollama(house):
    require(shutil.which("ollama"), "the ollama command")
    laptop, starter = house.laptop, models.starter()
    with house.appliance("", models=[starter]):
        assert laptop.discover("--url", house.box.address) == []
        for port in DEFAULT_PORT, DEFAULT_PORT + 1:
            with laptop.host.entered(), pytest.raises(ConnectionRefusedError):
                socket.create_connection((house.box.address, port), 10)
        on_the_box = Laptop(house.box, laptop.env["HOME"]).discover()
        assert [one["way"] for one in on_the_box] == ["loopback"]

    with house.appliance(PROFILE.read_text()) as service:
        wait_until(lambda: "Announcing" in service.log, "the announcement")
        [found] = laptop.discover()
        assert (found["id"], found["way"]) == (on_the_box[0]["id"], "mdns")

        [link] = qr.scan(service.log.rpartition("No device is paired")[2], dark_terminal=True)
        assert link.startswith("https://192.168.77.2:17833/pair#")
        assert "(admin)" in laptop.run(*LMSP, "connect", link)
        question = "What is the capital of France?"
        assert "Paris" in laptop.run(*LMSP, "chat", "--temperature=0", "--max-tokens=12", question)

        bridge = laptop.spawn("bridge")
        assert b"Bridging" in bridge.stdout.readline(), bridge.stderr.read()
        name = starter.stem.lower()
        assert name in laptop.run("ollama", "list")
        assert "llama" in laptop.run("ollama", "show", name)
        assert laptop.run("ollama", "run", name, question).strip()
        devices = json.loads(laptop.run(*LMSP, "devices", "--json"))
        assert [device["role"] for device in devices] == ["admin", "user"]
        assert devices[1]["last_seen_at"]
        bridge.terminate()
        assert (bridge.wait(30), bridge.stderr.read()) == (0, b"")


def test_an_answer_survives_a_new_address_and_an_impostor_at_the_old_one(house, tmp_path):
    laptop, overheard = house.laptop, tmp_path / "overheard"
    with house.appliance(PROFILE.read_text(), scripted=True) as service:
        wait_until(lambda: "Announcing" in service.log, "the announcement")
        [found] = laptop.discover()
        paired = laptop.host.run(
            *LMSP, "connect", service.pairing_code(), env=laptop.env, input="y\n"
        )
        assert paired.returncode == 0, paired.stderr
        assert paired.stderr.split("Fingerprint: ")[1][:64] in service.log

        third = house.lan.host("192.168.77.66")
        impostor = (sys.executable, "-m", "tests.support.impostor", found["id"], overheard)
        ready = third.spawn(*impostor, cwd=ROOT, stdout=subprocess.PIPE).stdout.readline()
        assert ready == b"announced\n"
        assert {one["address"] for one in laptop.discover() if one["id"] == found["id"]} == {
            "http://192.168.77.2:17832",
            "http://192.168.77.66:17832",
        }

        # The old address goes silent, so nothing tells the laptop that its connection is dead.
        with laptop.in_mid_answer():
            house.box.set_address("192.168.77.20")

        # Now the impostor takes the old address, and for a while is all that there is to find.
        with laptop.in_mid_answer():
            house.box.set_address(None)
            third.add_address("192.168.77.20/24")
            laptop.host.ip("neighbour", "flush", "all")
            wait_until(lambda: "77.20:17832" in overheard.read_text(), "the impostor's turn")
            house.box.set_address("192.168.77.21")

    heard = overheard.read_text()
    assert "refused the certificate" in heard
    assert {line for line in heard.splitlines() if "HTTP/1.1" in line} == {
        "GET /.well-known/lmsp.json HTTP/1.1"
    }
    assert "authorization" not in heard.lower()
