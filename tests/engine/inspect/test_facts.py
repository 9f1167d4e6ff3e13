import pytest

from appliance.engine.inspect.facts import facts_of
from appliance.engine.inspect.header import Faulty, header_of
from appliance.engine.inspect.messages import Subject
from tests.engine.convert.checkpoints import KV_HEADS, LAYERS, converted, write_bert, write_llama
from tests.support.tiny_models import write_tiny_model


def facts(path, context=None, kv_type="f16"):
    return facts_of(Subject((str(path),), None, context, kv_type), header_of([path]))


@pytest.mark.parametrize(
    ("trained", "chosen", "context"),
    [(131072, None, 32768), (8192, None, 8192), (131072, 65536, 65536), (8192, 65536, 8192)],
)
def test_the_context_is_32k_or_the_owners_but_never_past_its_own(
    tmp_path, trained, chosen, context
):
    path = converted(write_llama(tmp_path / "model", max_position_embeddings=trained))
    assert facts(path, chosen).context == context


def test_memory_grows_with_the_cache_and_less_with_a_quantised_one(tmp_path):
    path = converted(write_llama(tmp_path / "model", head_dim=64, max_position_embeddings=8192))
    cache_bytes = LAYERS * KV_HEADS * 64 * 2 * 2
    assert facts(path).memory_per_token > cache_bytes
    assert facts(path).memory_per_token > facts(path, kv_type="q8_0").memory_per_token


@pytest.mark.parametrize("architecture", ["gemma3", "lfm2", "mamba"])
def test_a_layer_with_a_window_or_a_state_takes_less_than_a_full_cache(tmp_path, architecture):
    for name in ("llama", architecture):
        write_tiny_model(tmp_path / name, name)
    full, saving = (facts(tmp_path / name).memory_per_token for name in ("llama", architecture))
    assert saving < full


def test_an_embedder_can_do_nothing_else(tmp_path):
    found = facts(converted(write_bert(tmp_path / "model"), "bert"))
    assert (found.capabilities, found.width) == ({"embeddings"}, 64)


def test_a_misshapen_tensor_is_found_before_any_load(tmp_path):
    path = converted(write_llama(tmp_path / "model", intermediate_size=128))
    with pytest.raises(Faulty, match="wrong shape"):
        facts(path)
