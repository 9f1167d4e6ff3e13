"""Real models, made once by the product's own importer and kept between runs."""

import fcntl
import tempfile
from pathlib import Path

CACHE = Path.home() / ".cache" / "lmsp-tests"
STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def starter():
    return _converted(STARTER, "llama", "Q8_0")


def embedder():
    return _converted(EMBEDDER, "bert", "F16")


def _converted(repository, architecture, quantization):
    from huggingface_hub import snapshot_download

    from appliance.engine.convert.export import convert

    name = repository.partition("/")[2]
    path = CACHE / "models" / f"{name}-{quantization}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (CACHE / "models.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                snapshot_download(
                    repository, allow_patterns=["*.json", "model.safetensors"], local_dir=folder
                )
                made = Path(folder) / "model.gguf"
                convert(
                    Path(folder),
                    made,
                    name=name,
                    architecture=architecture,
                    quantization=quantization,
                    progress=lambda *_: None,
                )
                made.rename(path)
    return path
