"""Listens to supervisord: kills a hung service, and ends it all when no restart can help."""

import logging
import os
import signal
import sys
from contextlib import redirect_stdout

import psutil
from supervisor.childutils import get_headers, listener

from appliance.cli.logs import start_logging
from appliance.cli.supervise.health import answers

log = logging.getLogger("appliance.watchdog")

# What the watchdog sends to the entry point, which chooses the exit status and the last line.
FATAL_SIGNAL = signal.SIGUSR1
CRASH_LOOP_SIGNAL = signal.SIGUSR2

# Patience is counted in supervisord's ticks, so that a machine's sleep is not taken for a hang.
_TICK_SECONDS = 5
_TICKS_TO_START = 24
_TICKS_TO_ANSWER = 6
_MAX_FAILED_STARTS = 5


class Watchdog:
    """The gateway answers while a worker loads a model, so a slow load is no hang."""

    def __init__(self) -> None:
        self._entry = int(os.environ["SUPERVISE_ENTRY_PID"])
        self._supervisord = psutil.Process(os.getppid())
        self._patience = _TICKS_TO_START
        self._silent_ticks = 0
        self._failed_starts = 0

    def tick(self) -> None:
        if self._supervisord.ppid() != self._entry:
            # The entry point was killed, and nobody else would stop the rest.
            self._supervisord.terminate()
        elif answers(os.environ["SUPERVISE_SOCKET"]):
            self._patience, self._silent_ticks, self._failed_starts = _TICKS_TO_ANSWER, 0, 0
        else:
            self._silent_ticks += 1
            if self._silent_ticks == self._patience:
                log.warning(f"The service has not answered for {self._patience * _TICK_SECONDS} s.")
                self._kill_service()

    def service_ended(self, fatally: bool) -> None:
        self._patience, self._silent_ticks = _TICKS_TO_START, 0
        self._failed_starts += 1
        if fatally:
            os.kill(self._entry, FATAL_SIGNAL)
        elif self._failed_starts < _MAX_FAILED_STARTS:
            log.warning("The service ended. Starting it again.")
        else:
            self.give_up()

    def give_up(self) -> None:
        os.kill(self._entry, CRASH_LOOP_SIGNAL)

    def _kill_service(self) -> None:
        for process in self._supervisord.children():
            if process.pid != os.getpid():
                process.kill()


def main() -> None:
    # Standard output is the line to supervisord.
    with redirect_stdout(sys.stderr):
        start_logging(os.environ["SUPERVISE_LOG_FORMAT"])
    watchdog = Watchdog()
    while True:
        headers, payload = listener.wait()
        event = get_headers(payload)
        if headers["eventname"] == "TICK_5":
            watchdog.tick()
        elif headers["eventname"] == "PROCESS_STATE_FATAL":
            watchdog.give_up()
        elif event["processname"] == "service":
            watchdog.service_ended(fatally=event["expected"] == "1")
        listener.ok()


if __name__ == "__main__":
    main()
