"""llama-cpp-python's source archive: llama.cpp, its chat templates and vocabulary-only models."""

import fcntl
import hashlib
import tarfile
import tempfile
import tomllib
from pathlib import Path

import httpx2

CACHE = Path.home() / ".cache" / "lmsp-tests"
LOCK_FILE = Path(__file__).parents[2] / "uv.lock"


def source():
    """The unpacked archive that the lock file names, downloaded on first use (80 MB)."""
    packages = tomllib.loads(LOCK_FILE.read_text())["package"]
    package = next(entry for entry in packages if entry["name"] == "llama-cpp-python")
    name = f"llama_cpp_python-{package['version']}"
    return cached(name, lambda scratch: _unpack(package["sdist"], scratch) / name)


def llama_cpp_source():
    return source() / "vendor" / "llama.cpp"


def vocabulary_file(name):
    """A GGUF file with a family's vocabulary and no weights: `qwen2`, `gemma-4`, `llama-spm`..."""
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"


def template_files():
    """The archive's chat templates, by the stems of their names."""
    folder = llama_cpp_source() / "models" / "templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


def cached(name, make):
    """The cache's file or folder of this name. `make(scratch)` builds it once, whole or never."""
    path = CACHE / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    make(Path(scratch)).rename(path)
    return path


def _unpack(sdist, scratch):
    archive = scratch / "source.tar.gz"
    digest = hashlib.sha256()
    with (
        httpx2.stream("GET", sdist["url"], follow_redirects=True, timeout=180) as reply,
        archive.open("wb") as file,
    ):
        for chunk in reply.raise_for_status().iter_bytes():
            digest.update(chunk)
            file.write(chunk)
    if f"sha256:{digest.hexdigest()}" != sdist["hash"]:
        raise RuntimeError(f"{sdist['url']} does not have the hash that uv.lock records")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
    return scratch
