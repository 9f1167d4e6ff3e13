"""A real worker process on real models."""

import asyncio
import base64
import io
import shutil

import gguf
import numpy as np
import pytest
from PIL import Image, ImageDraw

from appliance.backends.llama.process import find_devices
from appliance.protocol.errors import Problem
from appliance.protocol.requests import EmbeddingRequest
from tests.backends.llama.workers import answer, running
from tests.support import models
from tests.support.tiny_models import ARCHITECTURES, write_tiny_model
from tests.support.vision_model import vision_model

pytestmark = pytest.mark.slow


async def test_texts_embed_the_same_alone_and_batched_and_within_their_limits(tmp_path):
    async with running(models.embedder(), tmp_path, embeddings=True) as worker:

        async def embed(texts, **options):
            result = await worker.embed(
                EmbeddingRequest(model="m", input=texts, **options), "phone"
            )
            return np.array([np.frombuffer(vector, "<f4") for vector in result.vectors])

        texts = [f"Note {number}: " + "a cat sat " * (number % 5) for number in range(70)]
        batched, (first,), (last,) = await asyncio.gather(
            embed(texts), embed(texts[:1]), embed(texts[-1:])
        )
        assert np.linalg.norm(batched, axis=1) == pytest.approx(1, abs=1e-5)
        assert min(batched[0] @ first, batched[-1] @ last) > 0.9999
        assert batched[0] @ last < 0.9

        (short,) = await embed(texts[:1], dimensions=32)
        assert short == pytest.approx(first[:32] / np.linalg.norm(first[:32]), abs=1e-3)
        long = ["cat " * 900, "cat " * 90_000, f"cat{' ' * 100}" * 2000]
        *cuts, exact = await embed([*long, "cat " * 510], truncate=True)
        assert all(cut == pytest.approx(exact, abs=1e-4) for cut in cuts)
        with pytest.raises(Problem, match="Input 0 has over 1024 tokens"):
            await embed(long[1:])
        with pytest.raises(Problem, match="Input 1 has 513 tokens, and the model takes 512"):
            await embed(["cat", "cat " * 511])
        with pytest.raises(Problem, match="384 dimensions"):
            await embed(["cat"], dimensions=385)
        with pytest.raises(Problem, match="cannot do that"):
            await answer(worker, "Hello")


async def test_damaged_weights_give_an_error_and_no_vector(tmp_path):
    damaged = shutil.copy(models.embedder(), tmp_path / "damaged.gguf")
    tensors = gguf.GGUFReader(damaged, "r+").tensors
    next(each for each in tensors if "ffn_down.weight" in each.name).data[0] = np.nan
    async with running(damaged, tmp_path, embeddings=True) as worker:
        with pytest.raises(Problem, match="weights are damaged"):
            await worker.embed(EmbeddingRequest(model="m", input=["cat"]), "phone")


async def test_a_follow_up_about_an_image_does_not_read_it_again(tmp_path):
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((40, 40, 216, 216), fill="red")
    picture.save(file, "PNG")
    image = {"type": "image", "data": base64.b64encode(file.getvalue()).decode()}
    turns = [{"role": "user", "content": [image, {"type": "text", "text": "What colour is it?"}]}]
    model, projector = vision_model()
    async with running(model, tmp_path, projector=str(projector)) as worker:
        text, first = await answer(worker, turns, 12)
        assert "red" in text.lower()
        turns += [{"role": "assistant", "content": text}, {"role": "user", "content": "Its shape?"}]
        text, second = await answer(worker, turns, 12)
        assert "circle" in text.lower()
        assert second.cached_tokens >= first.input_tokens


@pytest.fixture
async def gpu():
    if not (found := (await find_devices("gpu")).gpus):
        pytest.skip("needs a GPU")
    return found[0]


@pytest.mark.gpu
async def test_a_model_that_fits_runs_wholly_on_the_gpu(gpu, tmp_path):
    async with running(models.starter(), tmp_path, device="gpu") as worker:
        assert gpu.name in worker.placement.device
        assert worker.placement.gpu_layers == worker.placement.layers
        assert worker.placement.gpu_memory > models.starter().stat().st_size
        assert "Paris" in (await answer(worker, "What is the capital of France?", 12))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_the_gpu_computes_what_the_cpu_does_also_from_its_cache(gpu, tmp_path, architecture):
    model = write_tiny_model(tmp_path / "tiny.gguf", architecture)
    story, texts = "Once upon a time. " * 10, []
    for device in ("cpu", "gpu"):
        async with running(model, tmp_path, device=device) as worker:
            await answer(worker, story + "The end.", 40, raw=True, disk_cache=False)
            text, usage = await answer(worker, story + "Next", 3, raw=True, disk_cache=False)
            assert usage.cached_tokens >= len(story)
            assert bool(worker.placement.gpu_layers) == (device == "gpu")
            texts.append(text)
    assert texts[0] == texts[1]
