from pathlib import Path

import pytest

from appliance.backends.llama.entries import Entry, with_projectors
from appliance.config.models import ModelSettings
from appliance.engine.inspect.messages import Facts
from appliance.models.volume import File, Found

CHAT = frozenset(["chat"])


def entry(path, **facts):
    stem = Path(path).stem.lower()
    found = Found(path, stem, (File(Path(f"{path}.gguf")),), read_only=False)
    return Entry(found, Facts(**facts), ModelSettings())


@pytest.mark.parametrize(
    ("projector", "width", "models", "owners"),
    [
        ("mmproj-Gem-4B-f16", 64, ["gem-4b-Q4_K_M", "gem-4b-Q8_0", "qw-4b-Q8_0"], 2),
        ("Gem-4B.mmproj-Q8_0", 768, ["Gem-4B.Q4_0", "gem-4b-it"], 1),
        ("mmproj-gem-4b", 64, ["google_gem-4b-it-Q4_0", "qw-4b"], 1),
        ("mmproj-model-f16", 64, ["gem-4b-Q4_K_M", "gem-4b-Q8_0", "other/qw-4b"], 2),
        ("mmproj-F16", 64, ["gem-4b", "qw-4b"], 0),
        ("mmproj-F16", 128, ["gem-4b"], 0),
        ("mmproj-gem-4b", 64, ["qw-4b", "other/gem-4b"], 0),
    ],
)
def test_a_projector_joins_only_the_models_that_are_clearly_its_own(
    projector, width, models, owners
):
    entries = [entry(name.replace(".", "-"), width=64, capabilities=CHAT) for name in models]
    entries.append(entry(projector.replace(".", "-"), projector=True, width=width))
    paired = with_projectors(entries)
    assert [each.id for each in paired if each.projector] == [each.id for each in entries[:owners]]
    assert len([each for each in paired if each.fault]) == (0 if owners else 1)


def test_a_model_with_a_projector_asks_for_the_memory_to_decode_an_image():
    model = entry("gem", width=64, capabilities=CHAT)
    (seeing,) = with_projectors([model, entry("mmproj-gem", projector=True, memory=1000)])
    assert seeing.demand.fixed == model.demand.fixed + 1000
