"""`lmsp doctor`."""

import typer

from appliance.cli.output import say


def doctor() -> None:
    """Check volumes, key, ports, network, sandbox and GPU, and give the fix for each fault."""
    import asyncio

    from appliance.cli.checks import examine
    from appliance.config import load_settings

    findings = asyncio.run(examine(load_settings()))
    for finding in findings:
        say(f"{finding.verdict:<6}{finding.subject:<12}{finding.text}")
    if any(finding.verdict == "FAULT" for finding in findings):
        raise typer.Exit(1)
