"""The key file: any random text, so that a Podman secret can stand in for it."""

import os
import secrets
from codecs import BOM_UTF8
from pathlib import Path

import psutil

from appliance import files
from appliance.protocol.errors import Fatal
from appliance.store.cipher import Cipher

_MIN_CHARACTERS = 32
_CONTAINER_MARKS = (Path("/run/.containerenv"), Path("/.dockerenv"))


def denied(path: Path, error: OSError) -> Fatal:
    return Fatal(
        f"Cannot use {error.filename or path} as uid {os.getuid()}: {error.strerror}. In a "
        "container, mount a volume there; for a folder of the host add the mount option :U "
        "(ownership), and :Z under SELinux."
    )


def read_key(path: Path) -> Cipher | None:
    try:
        secret = path.read_bytes().removeprefix(BOM_UTF8).strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise denied(path, error) from None
    if len(secret) < _MIN_CHARACTERS:
        raise Fatal(
            f"The key in {path} is shorter than {_MIN_CHARACTERS} characters. "
            "`openssl rand -hex 32` makes a good one."
        )
    return Cipher.from_secret(secret)


def create_key(path: Path) -> Cipher:
    secret = secrets.token_hex(32).encode()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = files.new_draft(path)
        draft.write_bytes(secret + b"\n")
        files.replace(draft, path)
    except OSError as error:
        raise denied(path, error) from None
    return Cipher.from_secret(secret)


def next_key_path(path: Path) -> Path:
    """Where a rotation keeps the new key until the store is under it."""
    return path.with_name(path.name + ".next")


def check_apart(key_file: Path, state_dir: Path) -> None:
    if key_file.resolve().is_relative_to(state_dir.resolve()):
        raise Fatal(
            f"key_file ({key_file}) is inside state_dir, so a copy of the state would hold its own "
            "key. Put the key in another folder or volume."
        )


def check_lasting(key_file: Path, state_dir: Path) -> None:
    if _vanishes(key_file) and not _vanishes(state_dir):
        raise Fatal(
            f"A key created at {key_file} would vanish with the container or at a reboot, and "
            f"the state in {state_dir} would be unreadable from then on. Mount a volume at "
            f"{key_file.parent}, or pass the key as a Podman secret."
        )


def check_replaceable(key_file: Path, state_dir: Path) -> None:
    # A new file would take a link's place, not its target's, and cannot take a mount's.
    linked = key_file.is_symlink() or key_file.resolve() in _mounts()
    if linked or not os.access(key_file.parent, os.W_OK):
        raise Fatal(
            f"{key_file} cannot be replaced; it may be a Podman secret or a link. Make a new "
            "key, pass it with --new-key-file, and start with that one from then on."
        )
    check_lasting(key_file, state_dir)


def _mounts() -> dict[Path, str]:
    """File system types by mount point. Of mounts on one point, the last covers the others."""
    return {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}


def _vanishes(path: Path) -> bool:
    resolved = path.resolve()
    mounts = _mounts()
    point = next((folder for folder in resolved.parents if folder in mounts), Path("/"))
    if resolved in mounts:
        point = resolved
    in_container = any(mark.exists() for mark in _CONTAINER_MARKS)
    return mounts.get(point) in {"tmpfs", "ramfs"} or (in_container and point == Path("/"))
