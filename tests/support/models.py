"""Real models, pulled once by the product's own importer and kept between runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tests.support.llama_source import cached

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
    def make(folder):
        # In a thread, since the caller's may be running an event loop.
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, _pull(f"{repository}:{tag}", folder)).result()
        return next(folder.rglob("*.gguf"))

    return cached(f"models/{repository.partition('/')[2]}-{tag}.gguf", make)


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
