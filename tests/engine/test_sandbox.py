import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import require


def attempt(mode):
    require(sys.platform == "linux", "Linux")
    stage = Path(__file__).parent / "confinement" / "stage.py"
    return json.loads(subprocess.check_output([sys.executable, stage, mode]))


def test_every_attempt_works_without_the_sandbox():
    assert [name for name, worked in attempt("free")["worked"].items() if not worked] == []


@pytest.mark.parametrize("mode", ["cpu", "gpu"])
def test_a_confined_worker_computes_and_reaches_nothing_else(mode):
    report = attempt(mode)
    require(report["protections"] == ["landlock", "seccomp"], "Landlock and libseccomp")
    assert report["failed"] == []
    assert [name for name, worked in report["worked"].items() if worked] == []


def test_confining_after_a_thread_has_started_is_refused():
    require(sys.platform == "linux", "Linux")
    program = (
        "import threading; from appliance.engine.sandbox import confine;"
        "threading.Thread(target=threading.Event().wait, daemon=True).start();"
        "confine([], [], gpu=False)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the sandbox would not cover it" in result.stderr
