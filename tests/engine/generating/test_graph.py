"""The copy of the queries changes which kernel runs, and not what it computes."""

import numpy as np
import pytest

from appliance.engine.native import graph
from appliance.engine.native.context import Context, Shape
from tests.engine.generating.rig import ROUNDING
from tests.support.tiny_models import ARCHITECTURES, FIRST_LETTER, LAYERS


def logits_of(model):
    context = Context(model, Shape(256, 1, 64, 8, 1, flash_attention=False))
    row = context.add(0, 0, range(FIRST_LETTER, FIRST_LETTER + 40), outputs=1)
    context.compute()
    logits = context.logits(row).copy()
    context.close()
    return logits


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_edited_graph_gives_the_logits_of_llama_cpps_own(tiny, kind, monkeypatch):
    edit, added = graph._copy_queries, set()

    def counting(arena, built):
        before = graph._node_count(built)
        edit(arena, built)
        added.add(graph._node_count(built) - before)

    monkeypatch.setattr(graph, "_copy_queries", counting)
    edited = logits_of(tiny(kind))
    assert added == {{"mamba": 0, "lfm2": 1}.get(kind, LAYERS)}
    monkeypatch.setattr(graph, "attach", lambda *arguments: None)
    assert np.abs(edited - logits_of(tiny(kind))).max() < ROUNDING
