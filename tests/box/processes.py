from contextlib import suppress

import psutil

from tests.support.service import wait_until


def running(first_pid, argument):
    """Waits for the process, of this one and those below it, that was given `argument`."""

    def find():
        first = psutil.Process(first_pid)
        for process in (first, *first.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if argument in process.cmdline():
                    return process
        return None

    return wait_until(find, f"a process with {argument}")


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
