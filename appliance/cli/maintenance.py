"""`lmsp backup`, `restore` and `rotate-key`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

if TYPE_CHECKING:
    from appliance.config import Settings

PassphraseFile = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Read the passphrase here instead of asking."),
]


def backup(
    file: Annotated[Path, typer.Argument(help="Where to write it, or - for standard output.")],
    passphrase_file: PassphraseFile = None,
) -> None:
    """Save devices, conversations and tasks under a passphrase, while the service runs."""
    import asyncio

    from appliance import files
    from appliance.config import load_settings
    from appliance.protocol.errors import Problem

    settings = load_settings()
    passphrase = _passphrase(passphrase_file, confirm=True)
    if file == Path("-"):
        asyncio.run(_download(settings, passphrase, sys.stdout.buffer))
        return
    if file.exists() and not file.is_file():
        raise Problem("invalid_request", f"{file} is no plain file. Name one, or - for the output.")
    try:
        draft = files.new_draft(file)
        try:
            with draft.open("wb") as target:
                asyncio.run(_download(settings, passphrase, target))
            files.replace(draft, file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Problem("invalid_request", f"Cannot write {file}: {error.strerror}.") from None
    print(f"Saved {file}. It opens with its passphrase alone; models are not in it.")


def restore(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(help="A backup, or - for standard input.")
    ],
    passphrase_file: PassphraseFile = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite an existing store.")
    ] = False,
) -> None:
    """Put a backup in place, while the service is stopped."""
    from appliance.cli.output import show_devices
    from appliance.config import load_settings
    from appliance.store import maintenance

    settings = load_settings()
    passphrase = _passphrase(passphrase_file, confirm=False)
    devices = maintenance.restore(settings, file, passphrase, replace=replace)
    print("Restored. These devices are admitted, even if they were revoked after the backup:")
    show_devices(devices)


def rotate_key(
    new_key_file: Annotated[
        Path | None,
        typer.Option(help="Use this key, such as a new Podman secret, instead of making one."),
    ] = None,
) -> None:
    """Encrypt the store under a new key, while the service is stopped."""
    from appliance.config import load_settings
    from appliance.store import maintenance

    settings = load_settings()
    maintenance.rotate_key(settings, new_key_file)
    if new_key_file:
        print(f"The store now opens only with the key in {new_key_file}. Start with that key.")
    else:
        print(f"The store now opens only with the new key in {settings.key_file}.")


async def _download(settings: "Settings", passphrase: str, target: BinaryIO) -> None:
    from appliance.client import Client
    from appliance.protocol.base import validate
    from appliance.protocol.status import BackupRequest

    request = validate(BackupRequest, {"passphrase": passphrase})
    async with (
        Client.local(settings.admin_socket) as client,
        client.open("POST", "backup", request) as reply,
    ):
        async for chunk in reply.aiter_bytes():
            target.write(chunk)


def _passphrase(file: Path | None, *, confirm: bool) -> str:
    if file is None:
        asked = typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm, err=True)
        return str(asked)
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\n")
    except UnicodeDecodeError:
        raise typer.BadParameter(f"{file} is not text in UTF-8. Save it as that.") from None
