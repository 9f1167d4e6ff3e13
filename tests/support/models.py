"""Real models, pulled once by the product's own importer and kept between runs."""

import asyncio
import fcntl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.llama_source import CACHE

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def starter(tag="Q8_0"):
    return _pulled(STARTER, tag)


def larger():
    return _pulled(LARGER, "Q8_0")


def embedder():
    return _pulled(EMBEDDER, "F16")


def _pulled(repository, tag):
    path = CACHE / "models" / f"{repository.partition('/')[2]}-{tag}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with (CACHE / "models.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # In a thread, since the caller's may be running an event loop.
            with tempfile.TemporaryDirectory(dir=CACHE) as folder, ThreadPoolExecutor() as pool:
                pool.submit(asyncio.run, _pull(f"{repository}:{tag}", Path(folder))).result()
                next(Path(folder).rglob("*.gguf")).rename(path)
    return path


async def _pull(name, folder):
    from appliance.backends.llama import LlamaBackend
    from appliance.config import Settings

    backend = LlamaBackend(Settings(state_dir=folder, models_dir=folder / "models"), vault=None)
    await backend.start()
    try:
        async for _ in backend.pull(name):
            pass
    finally:
        await backend.close()
