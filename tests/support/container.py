"""The image, run with the options of the Quadlet unit, on a port and volumes of its own."""

import json
import os
import re
import secrets
import shutil
import subprocess
from functools import cache, partial

import httpx2

from tests.support.needs import require
from tests.support.service import ROOT, free_port, wait_until

PODMAN = ROOT / "scripts" / "lib" / "podman"
VOLUMES = ("state", "models", "key")

_OPTION_BY_KEY = {
    "Network": "--network={}",
    "ReadOnly": "--read-only={}",
    "Tmpfs": "--tmpfs={}",
    "DropCapability": "--cap-drop={}",
    "NoNewPrivileges": "--security-opt=no-new-privileges={}",
    "Volume": "--volume={}",
}


def podman(*arguments, program=(PODMAN,), check=True, **options):
    command = [*program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def is_built(variant):
    found = shutil.which("podman") and podman("image", "exists", _image(variant), check=False)
    return bool(found) and found.returncode == 0


@cache
def current_image(variant="cpu"):
    """Brings the image up to date. Its first build takes too long for a test to start it."""
    require(is_built(variant), f"Podman and the image that `scripts/build-image {variant}` builds")
    subprocess.run([ROOT / "scripts" / "build-image", variant], check=True)
    return _image(variant)


def in_image(*command, options=()):
    arguments = (
        "--rm",
        "--pull=never",
        "--network=none",
        *options,
        "--entrypoint",
        command[0],
        current_image(),
    )
    return podman("run", *arguments, *command[1:])


def _image(variant):
    return f"localhost/lmsp-appliance:{variant}"


def _unit_options():
    unit = (ROOT / "firmware-like-config" / "lmsp.container").read_text()
    section = unit.partition("[Container]")[2].partition("[Service]")[0]
    return [
        _OPTION_BY_KEY[key].format(value)
        for key, value in re.findall(r"^(\w+)=(.*)$", section, re.MULTILINE)
        if key not in ("ContainerName", "Image")
    ]


class Container:
    """`without` leaves out the unit's options that hold any of these words; `options` adds some."""

    def __init__(self, *options, without=(), program=(PODMAN,), variant="cpu"):
        self.program = program
        self.podman = partial(podman, program=program)
        self.image = current_image(variant)
        self.name = f"lmsp-test-{secrets.token_hex(4)}"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        kept = [each for each in _unit_options() if not any(word in each for word in without)]
        self.options = [
            *(each.replace("--volume=lmsp-", f"--volume={self.name}-") for each in kept),
            f"--env=LMSP_PORT={self.port}",
            *(f"--env={name}" for name in os.environ if name.startswith("LMSP_ENGINE__")),
            *options,
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()
        self.podman(
            "volume", "rm", "--force", *(f"{self.name}-{each}" for each in VOLUMES), check=False
        )

    @property
    def log(self):
        command = [*self.program, "logs", self.name]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    @property
    def state(self):
        return json.loads(self.podman("container", "inspect", self.name).stdout)[0]["State"]

    def launch(self):
        self.remove()
        self.podman(
            "run", "--detach", "--pull=never", "--name", self.name, *self.options, self.image
        )

    def start(self):
        """A new container on the same volumes."""
        self.launch()

        def serving():
            assert self.state["Running"], self.log
            return " serving " in self.log

        wait_until(serving, "the container to serve")
        return self

    def refused_start(self):
        """Start one that is expected to end by itself. Returns the last line of its log."""
        self.launch()
        assert self.podman("wait", self.name, timeout=60).stdout.strip() == "78", self.log
        return self.log.splitlines()[-1]

    def remove(self):
        self.podman("rm", "--force", "--ignore", "--time=0", self.name)

    def run(self, *command):
        return self.podman("exec", self.name, *command).stdout.strip()

    def add_model(self, path):
        with path.open("rb") as model:
            copy = f"cd /var/lib/lmsp/models && cat > .copy && mv .copy {path.name}"
            self.podman("exec", "--interactive", self.name, "sh", "-c", copy, stdin=model)

    def http(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
