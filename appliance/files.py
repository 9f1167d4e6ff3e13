"""File operations that hold across a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(draft: Path, target: Path) -> None:
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def draft_of(target: Path) -> Path:
    return target.with_name(target.name + ".draft")


def new_draft(target: Path) -> Path:
    """An empty, owner-only file beside `target`, to be filled and then passed to `replace`."""
    draft = draft_of(target)
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    return draft


def write_durably(target: Path, content: bytes) -> None:
    """For what is no secret. The file holds either what it held before or all of `content`."""
    draft = target.with_name(f".{target.name}.new")
    draft.write_bytes(content)
    replace(draft, target)
