"""SmolVLM-256M and its projector as GGUF files, made once by llama.cpp's own converter."""

import json
import os
import shutil
import subprocess
import sys

from huggingface_hub import snapshot_download

from tests.support.llama_source import CACHE, cached, llama_cpp_source
from tests.support.needs import require

NAME = "smolvlm-256m"
REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONVERTER_NEEDS = ["torch==2.13.0", "transformers", "sentencepiece", "pillow"]
# The model's own setting cuts every image into 17 tiles of 512 pixels. This makes it two.
LONGEST_EDGE = 512


def vision_model():
    """The model's file and its projector's, side by side in a folder that holds nothing else."""
    require(
        (CACHE / NAME).exists() or os.environ.get("CI") or os.environ.get("LMSP_TEST_VISION"),
        "the vision model; LMSP_TEST_VISION=1 makes it, with a temporary PyTorch of up to 6 GB",
    )
    folder = cached(NAME, _convert)
    return folder / f"{NAME}.gguf", folder / f"mmproj-{NAME}.gguf"


def _convert(scratch):
    environment, weights, made = scratch / "environment", scratch / "weights", scratch / "made"
    python = environment / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", *CONVERTER_NEEDS], check=True
    )

    patterns = ["*.json", "*.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(REPOSITORY, allow_patterns=patterns), weights)
    preprocessor = weights / "preprocessor_config.json"
    settings = json.loads(preprocessor.read_text()) | {"size": {"longest_edge": LONGEST_EDGE}}
    preprocessor.write_text(json.dumps(settings))

    made.mkdir()
    convert = [python, llama_cpp_source() / "convert_hf_to_gguf.py", weights, "--outtype", "q8_0"]
    subprocess.run([*convert, "--outfile", made / f"{NAME}.gguf"], check=True)
    subprocess.run([*convert, "--outfile", made / f"mmproj-{NAME}.gguf", "--mmproj"], check=True)
    return made
