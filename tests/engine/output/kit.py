"""A sample of each family's output, and short ways to run the parser and the reader."""

import json
import random
import re
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from appliance.engine.output import Reader
from appliance.engine.output.calls import Call
from appliance.engine.output.families import FAMILIES, GENERAL, family_of
from appliance.engine.output.parser import Parser
from appliance.engine.output.pieces import Thought
from appliance.protocol.events import ReasoningDelta, TextDelta
from appliance.protocol.requests import ResponseRequest, Tool
from tests.engine.prompt.kit import small_vocabulary

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}
TOOLS = [WEATHER, CLOCK]
OSLO = ("weather", {"city": "Oslo", "days": 2})
JSON = '{"city": "Oslo", "days": 2}'


@dataclass(frozen=True)
class Sample:
    template: str
    """Just enough of one to show the family."""
    call: str
    """Of `OSLO`, as a grammar asks for it."""
    thought: str = "<think>Hm.</think>"
    answer_header: str = ""


def _dsml(mark, section):
    return (
        f'\n\n<{mark}{section}>\n<{mark}invoke name="weather">\n'
        f'<{mark}parameter name="city" string="true">Oslo</{mark}parameter>\n'
        f'<{mark}parameter name="days" string="false">2</{mark}parameter>\n'
        f"</{mark}invoke>\n</{mark}{section}>"
    )


def _glm(gap):
    pairs = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in OSLO[1].items())
    return gap.join(["<tool_call>weather", *pairs, "</tool_call>"])


def _deepseek(body):
    return (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
SAMPLES = {
    "general": Sample("</think>", HERMES_CALL),
    "Hermes": Sample('</think> <tool_call> "arguments": </tool_call>', HERMES_CALL),
    "Qwen XML": Sample(
        "</think> <tool_call> <function= <parameter=",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "GLM 4.5": Sample("</think> <tool_call> <arg_key>", _glm("\n")),
    "GLM 4.7": Sample("</think> <tool_call> </arg_key><arg_value>", _glm("")),
    "Llama 3": Sample(
        '<|start_header_id|> ipython "parameters": ',
        f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}',
        "",
    ),
    "Llama 4": Sample("<|header_start|> tools", '[weather(city="Oslo", days=2)]', ""),
    "Mistral": Sample("[THINK] [ARGS]", f"[TOOL_CALLS]weather[ARGS]{JSON}", "[THINK]Hm.[/THINK]"),
    "Mistral Nemo": Sample(
        "[TOOL_CALLS]", f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}]', ""
    ),
    "Gemma 4": Sample(
        "<|tool_call>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "gpt-oss": Sample(
        "<|channel|> functions.",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "DeepSeek V3": Sample(
        "</think> <｜tool▁sep｜> ```json",
        _deepseek(f"function<｜tool▁sep｜>weather\n```json\n{JSON}\n```"),
    ),
    "DeepSeek V3.1": Sample("</think> <｜tool▁sep｜>", _deepseek(f"weather<｜tool▁sep｜>{JSON}")),
    "DeepSeek V3.2": Sample(
        "</think> ｜DSML｜ function_calls>", _dsml("｜DSML｜", "function_calls")
    ),
    "DeepSeek V4": Sample("</think> ｜DSML｜ tool_calls>", _dsml("｜DSML｜", "tool_calls")),
    "DeepSeek V4.1": Sample("</think> ｜DSML｜", _dsml("｜DSML｜ ", "calls")),
    "Kimi K2": Sample(
        "</think> <|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "Kimi K3": Sample(
        "<|open|> <|sep|>",
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>",
    ),
}
NAMES = [family.name for family in (*FAMILIES, GENERAL)]
MARKER = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")


@dataclass
class Result:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    stop_reason: str | None = field(default=None, compare=False)


def parse(name, *chunks, tools=TOOLS, tail="", cut=False):
    parser = Parser(family_of(SAMPLES[name].template), [Tool(**tool) for tool in tools], tail)
    result = Result()
    for piece in [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(cut):
        if isinstance(piece, Call):
            result.calls.append((piece.name, piece.arguments))
        elif isinstance(piece, Thought):
            result.reasoning += piece.text
        else:
            result.text += piece
    return result


class Speaker:
    """Plays the model. By default the family's markers are control tokens."""

    def __init__(self, template, vocabulary, native_tools=True):
        self.vocabulary = vocabulary
        self.reader = Reader(vocabulary, template, native_tools)

    def start(self, tail="", **fields):
        request = ResponseRequest.model_validate({"model": "m", "input": "Hello", **fields})
        return self.reader.start(request, tail)

    def tokens(self, text):
        return self.vocabulary.tokenize(text, controls=True)

    def allowed(self, answer):
        logits = np.zeros(self.vocabulary.size, np.float32)
        answer.mask(logits)
        return logits == 0

    def may_say(self, text, **fields):
        """Whether the masks let the model write this and end."""
        answer = self.start(**fields)
        for token in [*self.tokens(text), self.vocabulary.eos]:
            if not self.allowed(answer)[token]:
                return False
            answer.accept(token)
        return True

    def say(self, text, cut=False, **fields):
        answer = self.start(**fields)
        tokens = self.tokens(text) if isinstance(text, str) else text
        deltas = [delta for token in tokens if not answer.stopped for delta in answer.accept(token)]
        return _result(deltas, answer, cut)

    def babble(self, seed, most=3000, **fields):
        """Random tokens within the masks, leaning to those that close something."""
        chance, answer, tokens = random.Random(seed), self.start(**fields), []
        while not answer.stopped and len(tokens) < most:
            allowed = np.flatnonzero(self.allowed(answer))
            closing = np.intersect1d(allowed, self._closers, assume_unique=True)
            choices = closing if len(closing) and chance.random() < 0.4 else allowed
            for token in answer.forced() or [int(chance.choice(choices))]:
                answer.accept(token)
                tokens.append(token)
        return tokens

    @cached_property
    def _closers(self):
        signs = [t for t in range(self.vocabulary.size) if self.vocabulary.piece(t) in b'" ] } ,']
        return sorted({*signs, *self.vocabulary.control_tokens})


def _result(deltas, answer, cut):
    last, reason = answer.finish(cut)
    result = Result(stop_reason=reason)
    for delta in deltas + last:
        if isinstance(delta, TextDelta):
            result.text += delta.delta
        elif isinstance(delta, ReasoningDelta):
            result.reasoning += delta.delta
        else:
            result.calls.append((delta.call.name, json.loads(delta.call.arguments)))
    return result


@cache
def speaker(name="general"):
    sample = SAMPLES[name]
    markers = sorted(
        {*MARKER.findall(sample.call + sample.thought), "<|other|>", "<|call|>", "<|return|>"}
    )
    return Speaker(sample.template, small_vocabulary(tuple(markers), ()))


def schema_format(schema):
    return {"type": "json_schema", "schema": schema}
