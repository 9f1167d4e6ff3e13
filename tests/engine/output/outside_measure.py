"""Replays the recorded outputs of the `canitoolcall` package and scores them by its own checks.

`python -m tests.engine.output.outside_measure even|odd` prints the figure for one half.
"""

import json
import re
import sys
import zlib
from collections import Counter

from canitoolcall import checks, chunking, fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from appliance.engine.output.calls import Call
from appliance.engine.output.families import family_of
from appliance.engine.output.parser import Parser
from appliance.engine.output.pieces import Thought
from appliance.protocol.requests import Tool
from tests.support.llama_source import template_files

# The package has no templates. Each model gets its own from llama.cpp, or its nearest relative's.
TEMPLATE_BY_MODEL = {
    "DeepSeek-V3-": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4": "deepseek-ai-DeepSeek-V4",
    "gemma-4": "google-gemma-4-31B-it",
    "GLM-4.5": "GLM-4.6",
    "GLM-": "GLM-4.7-Flash",
    "gpt-oss": "openai-gpt-oss-120b",
    "Kimi-K2-Instruct": "Kimi-K2-Instruct",
    "Kimi-K2": "Kimi-K2-Thinking",
    "Kimi-K3": "Kimi-K3",
    "Llama-": "meta-llama-Llama-3.3-70B-Instruct",
    "Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Devstral": "unsloth-mistral-Devstral-Small-2507",
    "stral-": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3.": "Qwen3.5-4B",
    "Qwen3-": "Qwen-Qwen3-0.6B",
}
# The models' tokenizers are not at hand, so text is cut into words and single signs instead. That
# splits every marker, which is harder on a parser than real tokens are.
UNIT = re.compile(r"\w{1,6}|.", re.DOTALL)
STRATEGIES = [s for s in chunking.DEFAULT_STRATEGIES if s.kind != "special"]


def parse(case, family, prompt_tail, chunks):
    parser = Parser(family, [Tool(**tool["function"]) for tool in case.tools], prompt_tail)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)]
    pieces += parser.finish(cut=case.truncated)
    return ParseResult(
        content="".join(piece for piece in pieces if isinstance(piece, str)),
        reasoning_content="".join(piece.text for piece in pieces if isinstance(piece, Thought)),
        tool_calls=tuple(
            ParsedToolCall(piece.name, json.dumps(piece.arguments))
            for piece in pieces
            if isinstance(piece, Call)
        ),
    )


def score(half):
    """The check rows of every case whose id has an even (0) or an odd (1) CRC-32."""
    groups, templates = fixtures.load_families(), template_files()
    rows = {}
    for case in fixtures.load_fixtures():
        if zlib.crc32(case.id.encode()) % 2 != half:
            continue
        model, group = case.reference_model, groups[case.family]
        template = next(name for part, name in TEMPLATE_BY_MODEL.items() if part in model)
        family = family_of(templates[template].read_text())
        tail = case.generation_prompt or group.reference_for(model).default_generation_prompt
        units = UNIT.findall(case.raw_output)
        streams = {
            way.id: parse(case, family, tail, map("".join, chunking.split(units, way)))
            for way in STRATEGIES
        }
        whole = parse(case, family, tail, [case.raw_output])
        rows[case.id] = checks.run_checks(case, group, Observation(whole, streams))
    return rows


def misses(rows):
    """Why each case that is not a strict pass is not."""
    return {
        case: next(row.detail for row in found if row.status is not Status.PASS)
        for case, found in rows.items()
        if checks.case_status(found) is not Status.PASS
    }


if __name__ == "__main__":
    scored = score(["even", "odd"].index(sys.argv[1]))
    for name, reason in misses(scored).items():
        print(f"{name}: {reason}")
    print(len(scored), dict(Counter(checks.case_status(rows).value for rows in scored.values())))
