"""Talking to the hub. It blocks and keeps global state, so it runs in a process of its own."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url
from huggingface_hub.errors import (
    DisabledRepoError,
    EgressLimitError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._headers import build_hf_headers

from appliance.models.names import HubName
from appliance.models.plan import HubFile, Plan, make_plan, unconvertible
from appliance.protocol.errors import Problem

Report = Callable[[Literal["downloading", "verifying"], int], None]

_PIECE = 2**18
_LARGEST_CONFIG = 2**24
_SPARE_DISK = 256 * 2**20  # The store may share the disk.
_TOKEN_ADVICE = "put an access token of yours in a file, and name that in `hub.token_file`"


class Hub:
    def __init__(self, url: str, token: str | None) -> None:
        # With telemetry on, the library asks the public hub for a list, whatever the endpoint.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        constants.DOWNLOAD_CHUNK_SIZE = _PIECE  # What a break can cost, and a step of progress.
        _open_session()
        self._url = url
        self._api = HfApi(endpoint=url, token=token or False)
        self._headers = build_hf_headers(token=token or False)

    def plan(self, name: HubName) -> Plan:
        with self._explained(name.repository):
            about = self._api.model_info(name.repository, revision=name.revision, timeout=60)
            commit = about.sha or "main"
            files = {
                entry.path: HubFile(
                    entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id
                )
                for entry in self._api.list_repo_tree(
                    name.repository, recursive=True, revision=commit
                )
                if isinstance(entry, RepoFile)
            }
            return make_plan(
                name, commit, files, lambda file: self._config(name.repository, commit, file)
            )

    def download(self, plan: Plan, workspace: Path, report: Report) -> None:
        """Fill `workspace/files`. What an earlier attempt left in `workspace` is carried on.

        The library's own download starts afresh after a kill, so this keeps the partial files.
        """
        parts = {path: workspace / "parts" / _part_name(file) for path, file in plan.files.items()}
        _prepare(workspace, parts)
        _check_space(plan, workspace, sum(part.stat().st_size for part in parts.values()))
        done = 0
        for path, file in plan.files.items():
            with self._explained(plan.repository), parts[path].open("a+b") as stored:
                self._complete(plan, file, stored, _offset(report, done))
            done += file.size
        for path, part in parts.items():
            (workspace / "files" / path).parent.mkdir(parents=True, exist_ok=True)
            part.rename(workspace / "files" / path)

    def _complete(self, plan: Plan, file: HubFile, stored: BinaryIO, report: Report) -> None:
        """A power cut can leave wrong bytes in a partial file, so that gets a second go."""
        for _ in range(2 if stored.tell() else 1):
            self._get(plan.repository, plan.commit, file, _Sink(stored, file, report))
            if _digest(stored, file, report) == file.digest:
                return
            stored.seek(0)
            stored.truncate()
        raise Problem(
            "hub_error",
            f"{file.path} does not match the digest that the hub gives for it, and was thrown "
            "away. Pull again; if that fails too, something on the way is changing the file.",
        )

    def _get(self, repository: str, commit: str, file: HubFile, sink: "_Sink") -> None:
        if sink.tell() < file.size:
            url = hf_hub_url(repository, file.path, revision=commit, endpoint=self._url)
            http_get(url, cast(BinaryIO, sink), resume_size=sink.tell(), headers=self._headers)

    def _config(self, repository: str, commit: str, file: HubFile) -> dict[str, Any]:
        text = io.BytesIO()
        if file.size <= _LARGEST_CONFIG:
            self._get(repository, commit, file, _Sink(text, file, lambda *_: None))
        try:
            return dict(json.loads(text.getvalue()))
        except (TypeError, ValueError):
            raise unconvertible(repository, "its config.json is not a JSON object") from None

    @contextmanager
    def _explained(self, repository: str) -> Iterator[None]:
        hub = urlsplit(self._url).hostname
        try:
            yield
        except HfHubHTTPError as error:
            raise _refusal(error, repository, f"The hub, {hub},") from None
        except httpx2.HTTPError as error:
            raise Problem(
                "hub_error",
                f"Cannot reach the hub, {hub} ({type(error).__name__}: {str(error)[:200]}). Check "
                "the network and `hub.url`, and pull again: it carries on where it stopped.",
            ) from None
        except OSError as error:
            if error.errno:  # The disk's. Without a number, it is the library's count of bytes.
                raise
            raise Problem("hub_error", f"{hub} sent only part of a file. Pull again.") from None
        except (KeyError, TypeError, ValueError):
            raise Problem(
                "hub_error", f"{hub} does not answer as a model hub does. Check `hub.url`."
            ) from None


class _Sink:
    """As much of a file as `http_get` uses. It takes no more bytes than the hub announced."""

    def __init__(self, stored: BinaryIO, file: HubFile, report: Report) -> None:
        self.tell, self.seek, self.truncate = stored.tell, stored.seek, stored.truncate
        self._stored, self._file, self._report = stored, file, report

    def write(self, piece: bytes) -> None:
        if self.tell() + len(piece) > self._file.size:
            raise Problem(
                "hub_error", f"The hub sent more of {self._file.path} than there is. Pull again."
            )
        self._stored.write(piece)
        self._report("downloading", self.tell())


def _open_session() -> None:
    """The library would do it at the first request, where these faults look like the hub's."""
    try:
        get_session()
    except (ImportError, ValueError, httpx2.InvalidURL):
        # Not quoted, since a proxy's address may hold a password.
        raise Problem(
            "hub_error",
            "Cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY. Give the service an "
            "http:// or https:// proxy, not SOCKS, or unset the variable.",
        ) from None
    except OSError as error:
        raise Problem(
            "hub_error", f"Cannot read the certificates that SSL_CERT_FILE names: {error.strerror}."
        ) from None


def _offset(report: Report, done: int) -> Report:
    return lambda stage, position: report(stage, done + position)


def _digest(stored: BinaryIO, file: HubFile, report: Report) -> str:
    """Of what is on the disk, not of what was meant to be."""
    digest = hashlib.sha256() if file.has_sha256 else hashlib.sha1(b"blob %d\0" % file.size)
    stored.seek(0)
    while piece := stored.read(_PIECE):
        digest.update(piece)
        report("verifying", stored.tell())
    return digest.hexdigest()


def _part_name(file: HubFile) -> str:
    """Tied to the content, so that a file which has changed on the hub is not spliced."""
    return hashlib.sha256(f"{file.digest} {file.path}".encode()).hexdigest()


def _prepare(workspace: Path, parts: dict[str, Path]) -> None:
    """Take back the files of an attempt that got further, and drop what is of no more use."""
    (workspace / "parts").mkdir(parents=True, exist_ok=True)
    for path, part in parts.items():
        if (workspace / "files" / path).exists():
            (workspace / "files" / path).rename(part)
        part.touch()
    for part in set((workspace / "parts").iterdir()) - set(parts.values()):
        part.unlink()
    for folder in set(workspace.iterdir()) - {workspace / "parts"}:
        shutil.rmtree(folder)


def _check_space(plan: Plan, workspace: Path, present: int) -> None:
    # A converted model lies beside its source for a moment, and is no larger.
    needed = plan.size * (2 if plan.architecture else 1) - present + _SPARE_DISK
    free = shutil.disk_usage(workspace).free
    if needed > free:
        raise Problem(
            "disk_full",
            f"Pulling {plan.repository} needs {needed / 1e9:.2f} GB on the model volume, which has "
            f"{free / 1e9:.2f} GB free. Delete a model with `lmsp rm`, or pull a smaller one.",
        )


def _refusal(error: HfHubHTTPError, repository: str, hub: str) -> Problem:
    status = error.response.status_code
    if isinstance(error, GatedRepoError):
        return Problem(
            "hub_denied",
            f"{repository} is gated. Accept its terms on its page on the hub, {_TOKEN_ADVICE}.",
        )
    if isinstance(error, DisabledRepoError):
        return Problem("hub_denied", f"{hub} has disabled {repository}. Pull another build of it.")
    if isinstance(error, EgressLimitError) or status == 429:
        return Problem(
            "hub_error",
            f"{hub} limits how much this box or its account may fetch, and the limit is reached. "
            f"Pull again later. If you have not yet, {_TOKEN_ADVICE}.",
        )
    if isinstance(error, RevisionNotFoundError):
        return Problem("model_not_found", f"{repository} has no such branch or commit.")
    if isinstance(error, RepositoryNotFoundError) or status == 404:
        return Problem(
            "model_not_found",
            f"{hub} has no model {repository}. Check the spelling. For a private repository, "
            f"{_TOKEN_ADVICE}.",
        )
    if status in {401, 403}:
        return Problem(
            "hub_denied",
            f"{hub} denied access to {repository} (status {status}). Check the token in "
            "`hub.token_file`, and that it may read this repository.",
        )
    return Problem("hub_error", f"{hub} answered with status {status}. Pull again later.")
