import pytest

from appliance.models.names import parse_name
from appliance.models.plan import HubFile, make_plan
from appliance.protocol.errors import Problem

USUAL = [
    "README.md",
    "M-IQ4_XS.gguf",
    "M-Q4_K_M.gguf",
    "M-noMTP-Q4_K_M.gguf",
    "M-Q4_K_M-00001-of-00002.gguf",
    "M-Q4_K_M-00002-of-00002.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.imatrix.gguf",
    "mtp-M-Q8_0.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
]
CHECKPOINT = ["config.json", "tokenizer.json", "model.safetensors"]


def plan(name, paths, **config):
    files = {path: HubFile(path, 1, "0" * 64) for path in paths}
    return make_plan(parse_name(name, "https://hub.test"), "commit", files, lambda file: config)


@pytest.mark.parametrize(
    ("name", "tag", "files"),
    [
        ("o/r", "q4_k_m", ["M-Q4_K_M.gguf"]),
        ("o/r:iq4_xs", "iq4_xs", ["M-IQ4_XS.gguf"]),
        ("o/r:Q4_K_XL", "ud-q4_k_xl", ["M-UD-Q4_K_XL.gguf"]),
        ("o/r:M-noMTP-Q4_K_M.gguf", "m-nomtp-q4_k_m", ["M-noMTP-Q4_K_M.gguf"]),
        ("hf.co/o/r/blob/main/M-IQ4_XS.gguf", "iq4_xs", ["M-IQ4_XS.gguf"]),
        *(
            (name, "q8_0", ["M-Q8_0-00001-of-00002.gguf", "M-Q8_0-00002-of-00002.gguf"])
            for name in (
                "o/r:Q8_0",
                "hf.co/o/r/tree/main/Q8_0",
                "hf.co/o/r/blob/main/Q8_0/M-Q8_0-00002-of-00002.gguf",
            )
        ),
    ],
)
def test_a_name_chooses_one_model_with_all_of_its_parts(name, tag, files):
    chosen = plan(name, USUAL)
    assert (chosen.tag, list(chosen.files)) == (tag, files)


@pytest.mark.parametrize(
    ("paths", "tag"),
    [
        (["m.f16.gguf", "m.Q8_0.gguf", "m.Q2_K.gguf"], "q8_0"),
        (["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf"], "mxfp4"),
        (["model.gguf"], "model"),
        (["m-Q8_0.gguf", "m-MXFP4_MOE.gguf", "m-UD-Q4_K_M.gguf"], "ud-q4_k_m"),
        (["m-Q8_0.gguf", "m-UD-Q4_K_XL.gguf"], "ud-q4_k_xl"),
        (["m-IQ4_XS-imatrix.gguf", "m-imatrix.gguf"], "iq4_xs"),
    ],
)
def test_without_q4_k_m_the_nearest_thing_is_taken(paths, tag):
    assert plan("o/r", paths).tag == tag


def test_the_projector_comes_along_and_is_never_the_model():
    paths = ["mmproj-F32.gguf", "mmproj-F16.gguf", "M-F16.gguf"]
    assert list(plan("o/r:F16", paths).files) == ["M-F16.gguf", "mmproj-F16.gguf"]


def test_a_path_from_the_hub_cannot_leave_the_models_folder():
    assert list(plan("o/r", ["../../M-Q4_K_M.gguf", ".hidden.gguf"]).files) == ["M-Q4_K_M.gguf"]
    paths = [*CHECKPOINT, "../config.json", "../model.safetensors"]
    assert sorted(plan("o/r", paths, model_type="llama").files) == sorted(CHECKPOINT)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("o/r:Q4_K", "no Q4_K file.*IQ4_XS.*Q8_0"),
        ("o/r:BF16", "only 1 of the 2 parts"),
        ("hf.co/o/r/blob/main/other.gguf", "no model at that address"),
    ],
)
def test_a_file_that_is_not_there_is_not_replaced_by_another(name, cause):
    with pytest.raises(Problem, match=cause):
        plan(name, USUAL)


def test_a_conversion_fetches_only_what_it_reads():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    extras = ["consolidated.safetensors", "pytorch_model.bin", "modeling.py", "onnx/config.json"]
    chosen = plan("o/r", [*CHECKPOINT, *shards, *extras], model_type="mistral")
    assert (chosen.architecture, chosen.tag) == ("llama", "q8_0")
    assert list(chosen.files) == ["config.json", "tokenizer.json", *shards]


@pytest.mark.parametrize(
    ("name", "paths", "config", "cause"),
    [
        ("o/r", CHECKPOINT, {"model_type": "qwen3"}, "'qwen3'"),
        ("o/r", CHECKPOINT, {"model_type": "llama", "quantization_config": {"bits": 4}}, "another"),
        ("o/r:Q4_K_M", CHECKPOINT, {"model_type": "llama"}, "only Q8_0 and F16"),
        ("o/r", ["config.json", "pytorch_model.bin"], {}, "lacks safetensors"),
    ],
)
def test_what_cannot_be_converted_points_to_its_gguf_builds(name, paths, config, cause):
    with pytest.raises(Problem, match=f"{cause}.*OWNER/r-GGUF"):
        plan(name, paths, **config)
