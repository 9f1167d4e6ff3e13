"""Which of a repository's files make the model that a name asks for."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, NoReturn

from msgspec import Struct

from appliance.models.filenames import FileSet, file_sets, is_gguf, is_projector, quantization_in
from appliance.models.names import HubName
from appliance.protocol.errors import Problem

_PREFERRED = (
    "q4_k_m",
    "mxfp4",
    "q4_k_xl",
    "q4_k_s",
    "q4_0",
    "iq4_xs",
    "q5_k_m",
    "q6_k",
    "q8_0",
    "f16",
    "bf16",
)
_PREFERRED_PROJECTOR = ("f16", "bf16", "q8_0", "f32")
# Importance matrices and draft models are GGUF files too. `M-Q4_K_M-imatrix` is a model.
_ACCESSORY = re.compile(r"^(?!.*q[0-9]_).*imatrix(_\w+)?$|^(mtp|eagle3|dflash)-")
# By `model_type`: llama.cpp's name for it, and the tags that it converts to, the default first.
_CONVERSIONS = {
    "llama": ("llama", ("q8_0", "f16")),
    "mistral": ("llama", ("q8_0", "f16")),
    "bert": ("bert", ("f16", "q8_0")),
}
_WEIGHTS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")
_SETTINGS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|modules|chat_template)\.json"
    r"|chat_template\.jinja|[0-9]+_Pooling/config\.json"
)


class HubFile(Struct, frozen=True):
    path: str
    size: int
    digest: str
    """SHA-256 for a large file, and git's SHA-1 for a small one."""

    @property
    def has_sha256(self) -> bool:
        return len(self.digest) == 64


class Plan(Struct, frozen=True):
    repository: str
    commit: str
    tag: str
    files: dict[str, HubFile]
    """By the path that each gets here."""
    architecture: str | None = None
    """Set when the files are safetensors, to be converted."""

    @property
    def key(self) -> str:
        """Names the model's folder. The hub allows no `--` in a name, so no two models share it."""
        return f"{self.repository.replace('/', '--')}--{self.tag}".lower()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def digests(self) -> dict[str, str]:
        return {path: file.digest for path, file in self.files.items()}


def make_plan(
    name: HubName,
    commit: str,
    files: Mapping[str, HubFile],
    read_config: Callable[[HubFile], dict[str, Any]],
) -> Plan:
    sets = file_sets(path for path in files if is_gguf(path) and _is_plain(path))
    models = [s for s in sets if not is_projector(s.stem) and not _ACCESSORY.search(s.stem)]
    if not models:
        return _conversion(name, commit, files, read_config)
    tag, model = _choose(name, _by_tag(models))
    if not model.complete:
        raise Problem(
            "hub_error",
            f"{name.repository} has only {len(model.parts)} of the {model.expected} parts of "
            f"{tag.upper()}. Pull another quantisation.",
        )
    projectors = _by_tag([s for s in sets if is_projector(s.stem)])
    best = [projectors[t] for t in (*_PREFERRED_PROJECTOR, *projectors) if t in projectors]
    paths = model.paths + (best[0].paths if best else [])
    return Plan(name.repository, commit, tag, {PurePosixPath(p).name: files[p] for p in paths})


def _is_plain(path: str) -> bool:
    """Whether the last part of a path from the hub is safe as the name of a file."""
    return bool(re.fullmatch(r"\w[\w .,+()@=\[\]-]{0,200}", PurePosixPath(path).name))


def _by_tag(sets: list[FileSet]) -> dict[str, FileSet]:
    """Where several files have one quantisation, the plainest gets it as its tag."""
    tagged: dict[str, FileSet] = {}
    for files in sorted(sets, key=lambda s: (not s.complete, len(s.stem), s.expected, s.paths)):
        whole_name = re.sub(r"[^a-z0-9_.+-]+", "-", files.stem)[:100]
        tag = quantization_in(files.stem) or whole_name
        tagged.setdefault(whole_name if tag in tagged else tag, files)
    return tagged


def _choose(name: HubName, tagged: dict[str, FileSet]) -> tuple[str, FileSet]:
    if name.file:
        tagged = {
            tag: files
            for tag, files in tagged.items()
            if any(PurePosixPath(path).is_relative_to(name.file) for path in files.paths)
        } or _refuse(name, "has no model at that address", tagged)
    if name.tag:
        stem = name.tag.removesuffix(".gguf")
        by_stem = (tag for tag, files in tagged.items() if files.stem == stem)
        wanted = [*_spellings(name.tag), *by_stem]
    elif len(tagged) == 1:
        wanted = list(tagged)
    else:
        wanted = [spelling for tag in _PREFERRED for spelling in _spellings(tag)]
    for tag in wanted:
        if tag in tagged:
            return tag, tagged[tag]
    return _refuse(name, f"has no {(name.tag or _PREFERRED[0]).upper()} file", tagged)


def _spellings(tag: str) -> tuple[str, str]:
    """Unsloth publishes some quantisations only in its own variant, as `UD-Q4_K_M`."""
    return tag, f"ud-{tag}"


def _refuse(name: HubName, cause: str, tags: Iterable[str]) -> NoReturn:
    listed = ", ".join(sorted(tag.upper() for tag in tags)[:40])
    raise Problem(
        "model_not_found",
        f"{name.repository} {cause}. Pull {name.repository}:TAG with one of these: {listed}.",
    )


def _conversion(
    name: HubName,
    commit: str,
    files: Mapping[str, HubFile],
    read_config: Callable[[HubFile], dict[str, Any]],
) -> Plan:
    weights = [path for path in files if _WEIGHTS.fullmatch(path)]
    if not (weights and {"config.json", "tokenizer.json"} <= files.keys()):
        raise unconvertible(name.repository, "it lacks safetensors, config.json or tokenizer.json")
    config = read_config(files["config.json"])
    kind = str(config.get("model_type"))
    if kind not in _CONVERSIONS:
        raise unconvertible(
            name.repository, f"its architecture is {kind[:40]!r}, not Llama or BERT"
        )
    if config.get("quantization_config") or config.get("quantization"):
        raise unconvertible(name.repository, "it is quantised for another runtime")
    architecture, tags = _CONVERSIONS[kind]
    if name.tag not in {None, *tags}:
        offered = " and ".join(map(str.upper, tags))
        raise unconvertible(name.repository, f"the converter makes only {offered}")
    shards = [path for path in weights if path != "model.safetensors"]
    paths = [*filter(_SETTINGS.fullmatch, files), *(weights if len(weights) == 1 else shards)]
    chosen = {path: files[path] for path in paths}
    return Plan(name.repository, commit, name.tag or tags[0], chosen, architecture)


def unconvertible(repository: str, reason: str) -> Problem:
    return Problem(
        "unsupported",
        f"{repository} has no GGUF file and cannot be converted: {reason}. Pull one of its GGUF "
        "builds instead. Its page on the hub lists them under Quantizations, with names like "
        f"OWNER/{repository.partition('/')[2]}-GGUF.",
    )
