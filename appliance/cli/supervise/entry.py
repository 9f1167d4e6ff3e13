"""The first process. It makes up for what supervisord lacks as a container's entry point.

supervisord always exits with 0, cannot log to a socket, and leaves its children behind if killed.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from appliance.cli import FATAL_STATUS
from appliance.cli.logs import start_logging
from appliance.cli.supervise.watchdog import CRASH_LOOP_SIGNAL, FATAL_SIGNAL
from appliance.config import Settings
from appliance.protocol.errors import Fatal

log = logging.getLogger(__name__)

_STOP_SECONDS = 9
_CRASH_LOOP_STATUS = 1
_STATUS_BY_SIGNAL = {
    signal.SIGTERM: 0,
    signal.SIGINT: 0,
    signal.SIGHUP: 0,
    signal.SIGQUIT: 0,
    FATAL_SIGNAL: FATAL_STATUS,
    CRASH_LOOP_SIGNAL: _CRASH_LOOP_STATUS,
}


def supervise(settings: Settings) -> int:
    """Run supervisord until it ends, and return the status to exit with."""
    start_logging(settings.log_format)
    try:
        scratch = tempfile.TemporaryDirectory(prefix="lmsp-")
    except OSError:
        raise Fatal(
            "There is no writable temporary folder. Give a read-only container `--tmpfs /tmp`."
        ) from None
    with scratch as folder:
        return _Supervision().run(_environment(settings, folder))


def _environment(settings: Settings, scratch: str) -> dict[str, str]:
    return os.environ | {
        "SUPERVISE_PYTHON": sys.executable,
        "SUPERVISE_SCRATCH": scratch,
        "SUPERVISE_FATAL_STATUS": str(FATAL_STATUS),
        "SUPERVISE_ENTRY_PID": str(os.getpid()),
        "SUPERVISE_SOCKET": str(settings.admin_socket),
        "SUPERVISE_LOG_FORMAT": settings.log_format,
    }


class _Supervision:
    def __init__(self) -> None:
        self._supervisord: int | None = None
        self._status: int | None = None

    def run(self, environment: dict[str, str]) -> int:
        for number in _STATUS_BY_SIGNAL:
            signal.signal(number, self._stop)
        configuration = Path(__file__).with_name("supervisord.conf")
        # A session of its own keeps a terminal's Ctrl-C from reaching it past this process.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "supervisor.supervisord", "-c", configuration],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._supervisord = process.pid
        signal.signal(signal.SIGALRM, lambda *_: _kill_session(process.pid))
        if self._status is not None:
            self._ask_to_stop()
        assert process.stdout
        relay = threading.Thread(target=_relay, args=[process.stdout.fileno()], daemon=True)
        relay.start()

        process.returncode = _reap_until(process.pid)
        self._supervisord = None
        _kill_session(process.pid)
        relay.join(timeout=0.5)
        if self._status is None:
            log.error(f"supervisord ended unasked, with status {process.returncode}.")
            return 1
        # After a fatal fault nothing is added: the service's own last line gives the reason.
        if self._status == _CRASH_LOOP_STATUS:
            log.error("The service keeps ending before it answers. Giving up; the cause is above.")
        return self._status

    def _stop(self, number: int, _frame: object) -> None:
        if self._status is None:
            self._status = _STATUS_BY_SIGNAL[signal.Signals(number)]
            self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        if self._supervisord:
            os.kill(self._supervisord, signal.SIGTERM)
            signal.alarm(_STOP_SECONDS)


def _reap_until(pid: int) -> int:
    """As a container's first process, this one inherits every orphan."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def _kill_session(session: int) -> None:
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)


def _relay(pipe: int) -> None:
    while output := os.read(pipe, 65536):
        # The service goes on when nobody reads its log any more.
        with suppress(OSError):
            while output:
                select.select([], [sys.stdout], [])
                output = output[os.write(sys.stdout.fileno(), output) :]
