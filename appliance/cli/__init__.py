"""The `lmsp` command, and the wiring of every other package."""

import io
import sys

# EX_CONFIG of sysexits.h, which tells a supervisor that a restart will not help.
FATAL_STATUS = 78


def main() -> None:
    from appliance.cli.app import app
    from appliance.cli.output import note

    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe gets the local code page, which cannot hold most of what a model says.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="lmsp")
    except Exception as error:
        # Imported here because it loads pydantic, which `--help` has no time for.
        from appliance.protocol.errors import Fatal, Problem

        if not isinstance(error, Fatal | Problem | OSError):
            raise
        sys.stdout.flush()
        note(str(error))
        sys.exit(FATAL_STATUS if isinstance(error, Fatal) else 1)
