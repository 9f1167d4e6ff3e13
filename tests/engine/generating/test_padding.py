"""An embedding model's vectors are the same without the padding of its keys and values."""

from contextlib import closing

import numpy as np
import pytest

from appliance.engine.native import padding
from appliance.engine.native.context import Context, Shape
from appliance.engine.native.model import Model
from tests.support import models

pytestmark = pytest.mark.slow

# Around the sizes at which flash attention changes its kernel, and the padding its length.
STEPS = ([1], [18], [18], [5, 7], [63], [64], [65, 30], [256], [257], [200, 100, 3], [512], [2])


def vectors(model):
    with closing(Context(model, Shape(512, 64, 512, 512, 1, embeddings=True))) as context:
        for lengths in STEPS:
            for slot, length in enumerate(lengths):
                context.add(slot, 0, range(1000 + slot, 1000 + slot + length), length)
            context.compute()
            yield from (context.embedding(slot).copy() for slot in range(len(lengths)))
            context.clear()


def test_every_layer_loses_its_padding_and_no_vector_changes(monkeypatch):
    left_padded = []
    with Model(models.embedder()) as model:
        shortened = list(vectors(model))
        monkeypatch.setattr(padding, "_shorten", lambda *chain: left_padded.append(chain))
        np.testing.assert_array_equal(shortened, list(vectors(model)))
        assert len(left_padded) == 2 * model.layers * len(STEPS)
