import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.models.names import HubName, parse_name, short_names
from appliance.protocol.errors import Problem

HUB = "https://huggingface.co"


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("Owner/Repo-GGUF", HubName("Owner/Repo-GGUF")),
        (" o/r:Q4_K_M\n", HubName("o/r", "q4_k_m")),
        ("o/r:LATEST", HubName("o/r")),
        ("hf.co/o/r:Q8_0", HubName("o/r", "q8_0")),
        ("HTTPS://HuggingFace.co/o/r/", HubName("o/r")),
        ("https://huggingface.co/o/r?library=x#use", HubName("o/r")),
        ("https://huggingface.co/o/r/tree/main", HubName("o/r", None, "main")),
        ("hf.co/o/r/tree/v1.0/Q6_K", HubName("o/r", None, "v1.0", "Q6_K")),
        ("hf.co/o/r/blob/main/README.md", HubName("o/r", None, "main")),
        (
            "hf.co/o/r/resolve/main/a%20b.gguf?download=true",
            HubName("o/r", None, "main", "a b.gguf"),
        ),
        ("hf.co/o/r/blob/refs%2Fpr%2F1/a.gguf", HubName("o/r", None, "refs/pr/1", "a.gguf")),
        ("hf.co/o/r?show_file_info=a.gguf", HubName("o/r", file="a.gguf")),
        ("Llama3.2:latest", HubName("bartowski/Llama-3.2-3B-Instruct-GGUF")),
    ],
)
def test_names_are_read_as_people_paste_them(name, meaning):
    assert parse_name(name, HUB) == meaning


def test_an_address_on_the_configured_hub_is_a_name_too():
    mirror = "http://mirror.test:8080/hub"
    assert parse_name(f"{mirror}/o/r", mirror) == parse_name("hf.co/o/r", mirror) == HubName("o/r")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("https://elsewhere.test/o/r", "only from the configured hub"),
        ("https://hf.co@elsewhere.test/o/r", "only from the configured hub"),
        ("registry.test/library/model", "only from the configured hub"),
        ("../r", "not the name"),
        ("o/..", "not the name"),
        ("/etc/passwd", "not the name"),
        ("o/r:../../x", "not the name"),
        ("o/r:", "not the name"),
        ("o/r\0", "control character"),
        ("hf.co/datasets/o/r", "not of a model"),
        ("hf.co/o/r/tree/%2E%2E", "not of a model"),
        ("", "short name"),
        ("vicuna", "short name"),
        ("qwen3:999b", "qwen3:4b"),
    ],
)
def test_another_name_is_refused_with_the_form_to_use(name, cause):
    with pytest.raises(Problem, match=cause) as refusal:
        parse_name(name, HUB)
    assert refusal.value.code == "invalid_model_name"
    assert "OWNER/REPO" in refusal.value.detail


def test_every_short_name_stands_for_a_repository():
    for name, full in short_names().items():
        assert parse_name(name, HUB).repository == full.partition(":")[0]


@given(st.lists(st.sampled_from([*"/:.?#%\\@a-_ ", "..", "hf.co/", "https://", "o/r", "/tree/"])))
def test_no_name_becomes_a_path_or_an_address(pieces):
    try:
        name = parse_name("".join(pieces), HUB)
    except Problem:
        return
    assert re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name.repository)
    assert ".." not in name.repository + (name.revision or "")
    assert "/" not in (name.tag or "")
