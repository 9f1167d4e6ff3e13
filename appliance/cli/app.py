"""The table of commands. `--help` loads all of them, so each imports its libraries when it runs."""

from typing import Annotated

import typer

from appliance import __version__
from appliance.cli import bridge, chat, devices, doctor, joining, maintenance, models, status, tasks

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lmsp {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve language models to a home or a small office, and use them."""


@app.command()
def start() -> None:
    """Run the appliance under its supervisor."""
    from appliance.cli import supervise

    supervise.start()


@app.command()
def serve() -> None:
    """Run the service alone, with no supervisor."""
    from appliance.cli import serve

    serve.serve()


for command in (
    *(devices.pair, devices.token, devices.devices, devices.revoke),
    *(models.pull, models.models, models.load, models.unload, models.rm),
    *(status.status, doctor.doctor),
    *(maintenance.backup, maintenance.restore, maintenance.rotate_key),
    *(joining.discover, joining.connect, joining.disconnect),
    *(chat.chat, bridge.bridge),
):
    app.command()(command)
app.add_typer(tasks.tasks, name="tasks")
