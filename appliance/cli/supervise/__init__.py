"""`lmsp start`: the entry point, the watchdog and the health check.

supervisord.conf here is a link to supervisor/, which is how the file gets into a wheel.
"""


def start() -> None:
    # The watchdog and the health check import this package too, and are to stay small.
    from appliance.cli.supervise.entry import supervise
    from appliance.config import load_settings
    from appliance.store import preflight

    settings = load_settings()
    preflight(settings)
    raise SystemExit(supervise(settings))
