"""Converted models, run by llama.cpp, against what the source models computed (see record.py)."""

import json

import numpy as np
import pytest
from llama_cpp import Llama

from appliance.engine.convert.checkpoint import Unconvertible
from tests.engine.convert.checkpoints import HERE, LLAMAS, TEXTS, converted, write_bert, write_llama
from tests.support import models

RESULTS = json.loads((HERE / "recorded" / "results.json").read_bytes())


def load(path, **options):
    return Llama(str(path), n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False, **options)


def ids_of(model):
    return [model.tokenize(text.encode()) for text in TEXTS]


def cosines(model, recorded):
    return np.sum(np.array(model.embed(TEXTS, normalize=True)) * recorded["vectors"], axis=1)


@pytest.mark.parametrize("variant", LLAMAS)
def test_a_llama_variant_gives_the_source_models_tokens_and_logits(tmp_path, variant):
    recorded = RESULTS[variant]
    model = load(converted(write_llama(tmp_path / "model", variant)), logits_all=True)
    assert ids_of(model) == recorded["ids"]
    model.eval([token for text in recorded["ids"] for token in text])
    logits = model.scores[model.n_tokens - 1, : len(recorded["logits"])]
    np.testing.assert_allclose(logits, recorded["logits"], atol=0.02)


@pytest.mark.parametrize(("tag", "cosine"), [("F16", 0.9999), ("Q8_0", 0.999)])
def test_a_cased_bert_is_pooled_as_its_modules_say(tmp_path, tag, cosine):
    model = load(converted(write_bert(tmp_path / "model"), "bert", tag), embedding=True)
    assert ids_of(model) == RESULTS["bert"]["ids"]
    assert min(cosines(model, RESULTS["bert"])) > cosine


@pytest.mark.slow
def test_the_embedder_matches_sentence_transformers():
    model, recorded = load(models.embedder(), embedding=True), RESULTS[models.EMBEDDER]
    assert ids_of(model) == recorded["ids"]
    assert min(cosines(model, recorded)) > 0.999


@pytest.mark.slow
@pytest.mark.parametrize(("tag", "near_tie"), [("F16", 0), ("Q8_0", 1)])
def test_the_starter_chooses_the_tokens_that_transformers_does(tag, near_tie):
    """Rounding to eight bits moves this small model's logits by up to 0.6, so ties may flip."""
    model, recorded = load(models.starter(tag), logits_all=True), RESULTS[models.STARTER]
    assert ids_of(model) == recorded["ids"]
    for answer in recorded["answers"]:
        model.reset()
        model.eval(answer["prompt"] + answer["greedy"][:-1])
        chosen = model.scores[len(answer["prompt"]) - 1 : model.n_tokens].argmax(axis=1)
        clear = np.array(answer["margins"]) >= near_tie
        assert clear.sum() >= 5
        assert chosen[clear].tolist() == np.array(answer["greedy"])[clear].tolist()


def test_weights_that_are_cut_short_are_named(tmp_path):
    path = write_llama(tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Unconvertible, match=r"model\.safetensors is cut short"):
        converted(path.parent)


def test_every_end_token_of_the_generation_settings_is_kept(tmp_path):
    folder = write_llama(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    metadata = load(converted(folder), vocab_only=True).metadata
    assert metadata["tokenizer.ggml.eos_token_id"] == "2"
    assert metadata["tokenizer.ggml.eot_token_id"] == "300"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "relu"}, "activation is relu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope scaling, longrope"),
        ({"num_hidden_layers": 1}, "model.layers.1.* is no part"),
        ({"num_hidden_layers": 3}, "blk.2.ffn_down is missing"),
        ({"tie_word_embeddings": False}, "no output layer"),
        ({"num_key_value_heads": -1}, "wrong with its config.json"),
        ({"hidden_size": "wide"}, "config.json is not as expected.*hidden_size"),
    ],
)
def test_a_llama_that_would_compute_something_else_is_refused(tmp_path, changes, reason):
    with pytest.raises(Unconvertible, match=reason):
        converted(write_llama(tmp_path / "model", **changes))


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("modules.json", "models.Transformer", "models.Dense", "Dense module"),
        ("modules.json", "1_Pooling", "x" * 300, "it has no x"),
        ("1_Pooling/config.json", "cls_token", "max_tokens", "pools by max_tokens"),
        ("model.safetensors", '"F32"', '"I32"', "quantised already"),
        ("model.safetensors", '"F32"', '"F16"', "does not match its shape"),
        ("model.safetensors", '"F32", ', '"F32"}}', "wrong with its model.safetensors"),
        ("tokenizer_config.json", "{", "[", "wrong with its .*tokenizer_config.json"),
        ("tokenizer.json", "BertNormalizer", "Precompiled", "rules that the converter does not"),
    ],
)
def test_a_bert_that_would_compute_something_else_is_refused(tmp_path, file, old, new, reason):
    path = write_bert(tmp_path / "model") / file
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(Unconvertible, match=reason):
        converted(tmp_path / "model", "bert")
