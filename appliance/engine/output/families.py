"""How each family of models marks reasoning and tool calls, and how its template is known."""

import re
from dataclasses import replace

from appliance.engine.output.syntax import (
    Calls,
    Envelope,
    Family,
    Headers,
    Json,
    Pythonic,
    Quoted,
    Reasoning,
    Tagged,
)

THINK = Reasoning("<think>", "</think>")
NOT_STRINGS = ("number", "boolean", "null", "object", "array")

HERMES = Calls("<tool_call>\n", "", Envelope(), "\n</tool_call>", separator="\n")

QWEN_XML = Calls(
    "<tool_call>\n",
    "<function={name}>\n",
    Tagged("<parameter={key}>", "</parameter>", padding="\n", gap="\n"),
    "</function>\n</tool_call>",
    separator="\n",
)

GLM_TAGS = Tagged("<arg_key>{key}</arg_key><arg_value>", "</arg_value>")
GLM = Calls("<tool_call>", "{name}", GLM_TAGS, "</tool_call>")
GLM_IN_LINES = replace(
    GLM,
    head="{name}\n",
    arguments=replace(GLM_TAGS, open="<arg_key>{key}</arg_key>\n<arg_value>", gap="\n"),
    separator="\n",
)

LLAMA_JSON = Calls("<|python_tag|>", "", Envelope("parameters"), separator="; ", bare="{")
LLAMA_PYTHON = Calls("", "", Pythonic(), bare="[")
LLAMA_OTHERS = (
    Calls("<|python_tag|>", "", Pythonic()),
    Calls("<|python_tag|>", "{name}.call", Pythonic()),
    Calls("<|python_start|>", "", Pythonic(), "<|python_end|>"),
    Calls("<|python_start|>", "", Envelope("parameters"), "<|python_end|>"),
    Calls("<function=", "{name}>", Json(), "</function>"),
)

MISTRAL_LIST = Calls("[TOOL_CALLS]", "", Envelope(listed=True))
MISTRAL_NAMED = tuple(
    Calls("[TOOL_CALLS]", head, Json())
    for head in ("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]", "{name}")
)
MISTRAL_THINK = (Reasoning("[THINK]", "[/THINK]"), THINK)

DEEPSEEK = Calls(
    "<｜tool▁call▁begin｜>",
    "{name}<｜tool▁sep｜>",
    Json(),
    "<｜tool▁call▁end｜>",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    head="function<｜tool▁sep｜>{name}\n```json\n",
    end="\n```<｜tool▁call▁end｜>",
    separator="\n",
)


def _dsml(mark: str, section: str) -> tuple[Calls, ...]:
    tagged = Calls(
        f"<{mark}invoke",
        ' name="{name}">\n',
        Tagged(
            f'<{mark}parameter name="{{key}}" string="{{kind}}">',
            f"</{mark}parameter>",
            gap="\n",
            kinds={"string": "true", **dict.fromkeys(NOT_STRINGS, "false")},
        ),
        f"</{mark}invoke>\n",
        section=(f"<{mark}{section}>\n", f"</{mark}{section}>"),
        lead="\n\n",
    )
    empty = replace(tagged, head=' name="{name}"/>', arguments=None, end="")
    return tagged, replace(tagged, arguments=Json()), empty


DSML_32 = _dsml("｜DSML｜", "function_calls")
DSML_4 = _dsml("｜DSML｜", "tool_calls")
DSML_41 = _dsml("｜DSML｜ ", "calls")

KIMI = Calls(
    "<|tool_call_begin|>",
    "functions.{name}:{number}<|tool_call_argument_begin|>",
    Json(),
    "<|tool_call_end|>",
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
KIMI_3 = Calls(
    "<|open|>call",
    ' tool="{name}" index="{number}"<|sep|>',
    Tagged(
        '<|open|>argument key="{key}" type="{kind}"<|sep|>',
        "<|close|>argument<|sep|>",
        kinds={kind: kind for kind in ("string", *NOT_STRINGS)},
        escapes={"&": "&amp;", '"': "&quot;"},
    ),
    "<|close|>call<|sep|>",
    section=("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    lead="<|close|>response<|sep|>",
)
KIMI_3_JSON = replace(
    KIMI_3,
    head=KIMI_3.head + '<|open|>json type="object"<|sep|>',
    arguments=Json(),
    end="<|close|>json<|sep|>" + KIMI_3.end,
)

# The first family whose signs are all in a template is the template's.
FAMILIES = (
    Family(
        "gpt-oss",
        (r"<\|channel\|>", r"functions\."),
        (
            Calls(
                "<|channel|>commentary to=",
                "functions.{name} <|constrain|>json<|message|>",
                Json(),
                separator=None,
            ),
        ),
        (Reasoning("<|channel|>analysis<|message|>", "<|end|>", then="<|start|>assistant"),),
        framing=("<|end|>", "<|call|>", "<|return|>"),
        headers=Headers(
            starts=("<|start|>", "<|channel|>"),
            first=" to=",
            end="<|message|>",
            recipient=r"to=(?:functions\.)?([^\s<]+)",
            reasoning=r"<\|channel\|>\s*analysis",
            answer="<|channel|>final<|message|>",
        ),
    ),
    Family(
        "Gemma 4",
        (r"<\|tool_call>",),
        (Calls("<|tool_call>", "call:{name}", Quoted('<|"|>'), "<tool_call|>"),),
        tuple(
            Reasoning(opener, "<channel|>", anywhere=True)
            for opener in ("<|channel>thought", "<|channel>")
        ),
        framing=("<channel|>",),
    ),
    Family(
        "Kimi K3",
        (r"<\|open\|>", r"<\|sep\|>"),
        (KIMI_3, KIMI_3_JSON),
        (Reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|>", "<|open|>response<|sep|>"),),
        framing=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    Family(
        "Kimi K2",
        (r"<\|tool_calls_section_begin\|>",),
        (KIMI, replace(KIMI, head=KIMI.head.removeprefix("functions."))),
        (THINK,),
    ),
    Family("DeepSeek V3.2", ("｜DSML｜", "function_calls>"), DSML_32 + DSML_4, (THINK,), "\n"),
    Family("DeepSeek V4", ("｜DSML｜", "tool_calls>"), DSML_4 + DSML_32 + DSML_41, (THINK,), "\n"),
    Family("DeepSeek V4.1", ("｜DSML｜",), DSML_41 + DSML_4, (THINK,), "\n"),
    Family(
        "DeepSeek V3", ("<｜tool▁sep｜>", "```json"), (DEEPSEEK_FENCED, DEEPSEEK), (THINK,), "\n"
    ),
    Family("DeepSeek V3.1", ("<｜tool▁sep｜>",), (DEEPSEEK, DEEPSEEK_FENCED), (THINK,), "\n"),
    Family("Mistral", (r"\[ARGS\]",), (*MISTRAL_NAMED, MISTRAL_LIST), MISTRAL_THINK),
    Family("Mistral Nemo", (r"\[TOOL_CALLS\]",), (MISTRAL_LIST, *MISTRAL_NAMED), MISTRAL_THINK),
    Family("GLM 4.7", ("<tool_call>", "</arg_key><arg_value>"), (GLM,), (THINK,), "\n "),
    Family("GLM 4.5", ("<tool_call>", "<arg_key>"), (GLM_IN_LINES,), (THINK,), "\n "),
    Family(
        "Qwen XML",
        ("<tool_call>", "<function=", "<parameter="),
        (QWEN_XML, replace(QWEN_XML, start="<function=", head="{name}>"), HERMES),
        (THINK,),
        "\n",
    ),
    Family(
        "Hermes",
        ("<tool_call>", r"""arguments\\?["']:""", r"\A(?![\s\S]*<tool_calls>)"),
        (HERMES,),
        (THINK,),
        "\n",
    ),
    Family("Llama 4", (r"<\|header_start\|>", "tools"), (LLAMA_PYTHON, LLAMA_JSON, *LLAMA_OTHERS)),
    Family(
        "Llama 3",
        (r"<\|start_header_id\|>", '"parameters": ', "ipython"),
        (LLAMA_JSON, LLAMA_PYTHON, *LLAMA_OTHERS),
    ),
)

GENERAL = Family(
    "general",
    (),
    (HERMES,),
    (
        THINK,
        Reasoning("<seed:think>", "</seed:think>"),
        Reasoning("<mm:think>", "</mm:think>"),
        Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
    "\n",
)

# For prompts that bypass the template. They have no tools, so nothing in their output is a marker.
PLAIN = replace(GENERAL, reasoning=())


def family_of(template: str | None, native_tools: bool = True) -> Family:
    """Without `native_tools` the prompt asks for calls in the general format.

    A model may still answer in the form that it was trained on, so that is read as well.
    """
    source = template or ""
    family = next(
        (known for known in FAMILIES if all(re.search(sign, source) for sign in known.signs)),
        GENERAL,
    )
    if not native_tools:
        family = replace(family, calls=tuple(dict.fromkeys(GENERAL.calls + family.calls)))
    # A family with framing always reasons, and its templates build their markers from parts.
    if family.framing:
        return family
    shown = [kind for kind in family.reasoning if kind.open in source or kind.close in source]
    others = [kind for kind in family.reasoning if shown and kind not in shown]
    return replace(family, reasoning=(*shown, *others))


def reasons(template: str | None) -> bool:
    """Whether the model writes reasoning that is told apart from its answer."""
    return bool(family_of(template).reasoning)


def has_known_calls(template: str | None) -> bool:
    """Whether the template's own way of writing tool calls is one that can be read."""
    return family_of(template).name != GENERAL.name
