"""The names that a model can be pulled by."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from appliance.models.filenames import is_gguf
from appliance.protocol.errors import Problem

_PUBLIC_HUB = {"huggingface.co", "www.huggingface.co", "hf.co"}
_WORD = r"(?!.*(?:\.\.|--))[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}"
_FORM = (
    "Name a repository on the hub as OWNER/REPO or OWNER/REPO:QUANTISATION, such as "
    "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M, or paste its address."
)


class HubName(Struct, frozen=True):
    repository: str
    tag: str | None = None
    """A quantisation, in lower case."""
    revision: str | None = None
    file: str | None = None
    """The file or the folder that a pasted address points at."""


def without_latest(name: str) -> str:
    return re.sub(r"(?i):latest\Z", "", name.strip())


def parse_name(name: str, hub_url: str) -> HubName:
    """An address only ever yields a repository's name. Nothing is fetched from it."""
    text = without_latest(name)
    if not text.isprintable():
        raise _invalid("The name holds a control character.")
    if "/" not in text:
        text = _short_name(text.lower())
    path, file_shown = _path_on_hub(text, hub_url)
    owner, _, rest = path.partition("/")
    repository, _, rest = rest.partition("/")
    repository, colon, tag = repository.partition(":")
    words_valid = all(re.fullmatch(_WORD, word) for word in (owner, repository))
    if not words_valid or (colon and not re.fullmatch(_TAG, tag)):
        raise _invalid("That is not the name of a repository.")
    revision, file = _place(rest) if rest else (None, None)
    return HubName(f"{owner}/{repository}", tag.lower() or None, revision, file or file_shown)


@cache
def short_names() -> dict[str, str]:
    return tomllib.loads(files(__package__).joinpath("short_names.toml").read_text("utf-8"))


def _short_name(name: str) -> str:
    if name in short_names():
        return short_names()[name]
    family = name.partition(":")[0]
    related = [known for known in short_names() if known.partition(":")[0] == family]
    if related:
        raise _invalid(f"Of that family, the known short names are {', '.join(related)}.")
    raise _invalid("That short name is not one that the appliance knows.")


def _path_on_hub(text: str, hub_url: str) -> tuple[str, str | None]:
    """The path below the hub's root, and the file that the hub's page was showing."""
    hub = urlsplit(hub_url.lower())
    hosts = _PUBLIC_HUB | {hub.netloc}
    address, _, query = text.partition("#")[0].partition("?")
    path, schemes = re.subn(r"(?i)\Ahttps?://", "", address)
    host, _, rest = path.partition("/")
    if host.lower() in hosts:
        below_prefix = host.lower() == hub.netloc and f"/{rest}".lower().startswith(hub.path)
        path = f"/{rest}"[len(hub.path) if below_prefix else 0 :]
        shown = re.search(r"(?:\A|&)show_file_info=([^&]+)", query)
        return path.strip("/"), unquote(shown[1]) if shown else None
    if schemes or (re.search("[.:]", host) and "/" in rest):
        raise _invalid(f"Models are pulled only from the configured hub, {hub.hostname}.")
    return text, None


def _place(rest: str) -> tuple[str, str | None]:
    view, _, rest = rest.partition("/")
    revision, _, file = (unquote(part) for part in rest.partition("/"))
    if view not in {"tree", "blob", "resolve"} or not re.fullmatch(r"\w+([./-]\w+)*", revision):
        raise _invalid("That address is not of a model's repository or of a file in one.")
    return revision, file if view == "tree" or is_gguf(file) else None


def _invalid(cause: str) -> Problem:
    return Problem("invalid_model_name", f"{cause} {_FORM}", param="model")
