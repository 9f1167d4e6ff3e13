"""The tools of a Responses request. Only functions reach the model."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from appliance.dialects.fields import Fields, Many, unsupported
from appliance.dialects.openai.shared import ByChoiceForm, Function, Mode, only
from appliance.protocol.base import JsonObject
from appliance.protocol.requests import MAX_TOOLS, NamedTool, Tool, ToolChoice

# The client would run these, and wait for calls in a form that only OpenAI's models know.
REFUSED_TOOLS = (
    "apply_patch",
    "computer",
    "computer_use_preview",
    "custom",
    "local_shell",
    "shell",
)


class FunctionTool(Function):
    IGNORED = frozenset({"allowed_callers", "async", "defer_loading", "output_schema"})

    type: Literal["function"] = "function"
    # Stricter than LMSP, and as OpenAI has it: a dot sets a namespace apart.
    name: str = Field(pattern=r"^[^.]+$")


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(pattern=r"^[^.]+$")
    description: str = ""
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS)


class OtherTool(Fields):
    type: str


def _tool_type(tool: object) -> str:
    kind = tool.get("type", "function") if isinstance(tool, dict) else None
    return kind if kind in ("function", "namespace") else "other"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[OtherTool, Tag("other")],
    Discriminator(_tool_type),
]


class NamedFunction(Fields):
    type: str
    name: str = ""
    namespace: str = ""


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[NamedFunction]


AnyChoice = Annotated[
    Mode
    | Annotated[NamedFunction, Tag("function")]
    | Annotated[AllowedChoice, Tag("allowed_tools")],
    ByChoiceForm,
]


def full_name(namespace: str, name: str) -> str:
    """LMSP has no namespaces. The name carries one, so that a stored call still shows it."""
    return f"{namespace}.{name}" if namespace else name


def name_fields(name: str) -> JsonObject:
    namespace, _, function = name.rpartition(".")
    return {"namespace": namespace, "name": function} if namespace else {"name": name}


def offered(given: list[AnyTool], choice: AnyChoice) -> tuple[list[Tool], ToolChoice]:
    tools = [function for tool in given for function in _functions(tool)]
    match choice:
        case NamedFunction():
            return tools, NamedTool(name=full_name(choice.namespace, choice.name))
        case AllowedChoice():
            functions = [tool for tool in choice.tools if tool.type == "function"]
            names = {full_name(tool.namespace, tool.name) for tool in functions}
            return only(tools, names), choice.mode
        case mode:
            return tools, mode


def _functions(tool: AnyTool) -> Iterator[Tool]:
    if isinstance(tool, FunctionTool):
        yield _tool(tool)
    elif isinstance(tool, Namespace):
        for index, function in enumerate(tool.tools):
            # A namespace's description can be pages long, so the model gets it once.
            yield _tool(function, tool.name, "" if index else tool.description)
    elif tool.type in REFUSED_TOOLS:
        raise unsupported("tools", f"offer a function in place of the tool of type {tool.type}")


def _tool(function: FunctionTool, namespace: str = "", preface: str = "") -> Tool:
    return Tool(
        name=full_name(namespace, function.name),
        description="\n\n".join(filter(None, (preface, function.description))),
        parameters=function.parameters,
        strict=function.strict,
    )
