"""What `chat` and `tasks submit` share: their options, and turning them into a request."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from appliance.client import Client

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PROMPT]...", help="Piped input is added after it.", show_default=False
    ),
]
ModelName = Annotated[
    str | None,
    typer.Option("--model", "-m", metavar="NAME", help="By default a loaded or the newest one."),
]
System = Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system message.")]
Temperature = Annotated[float | None, typer.Option("--temperature", help="0 is the least random.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", help="The longest answer.")]


def read_prompt(words: list[str] | None) -> str:
    from appliance.protocol.errors import Problem

    piped = "" if sys.stdin.isatty() else _decode(sys.stdin.buffer.read())
    prompt = "\n\n".join(part for part in (" ".join(words or []), piped) if part.strip())
    if not prompt:
        raise Problem("invalid_request", "Give a prompt, as an argument or on standard input.")
    return prompt


async def request_fields(
    client: "Client", model: ModelName, system: System, temperature: Temperature, most: MaxTokens
) -> dict[str, object]:
    """All of a request but its input."""
    return {
        "model": model or await _default_model(client),
        "instructions": system,
        "temperature": temperature,
        "max_output_tokens": most,
    }


async def _default_model(client: "Client") -> str:
    from appliance.protocol.errors import Problem

    usable = [
        model
        for model in await client.models()
        if model.capabilities.chat and model.state not in {"unavailable", "faulty"}
    ]
    if not usable:
        raise Problem(
            "model_not_found", "The service has no model that can chat. `lmsp pull` fetches one."
        )
    return max(usable, key=lambda model: (model.state == "loaded", model.modified_at)).id


def _decode(piped: bytes) -> str:
    from appliance.protocol.errors import Problem

    # Windows PowerShell saves text as UTF-16, and marks it.
    encoding = "utf-16" if piped[:2] in {b"\xff\xfe", b"\xfe\xff"} else "utf-8-sig"
    try:
        return piped.decode(encoding).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise Problem("invalid_request", "Standard input is not text in UTF-8.") from None
