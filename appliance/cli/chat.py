"""`lmsp chat`."""

import sys

from appliance.cli.prompts import (
    MaxTokens,
    ModelName,
    System,
    Temperature,
    Words,
    read_prompt,
    request_fields,
)
from appliance.cli.target import Service, Url, reach


def chat(
    words: Words = None,
    model: ModelName = None,
    system: System = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    url: Url = None,
    service: Service = None,
) -> None:
    """Talk to a model, or print one answer to a prompt."""
    import asyncio

    from appliance.cli.conversation import Conversation, converse

    prompt = None if sys.stdin.isatty() and not words else read_prompt(words)
    with asyncio.Runner() as runner:
        client = runner.run(reach(url, service))
        try:
            fields = runner.run(request_fields(client, model, system, temperature, max_tokens))
            conversation = Conversation(client, fields)
            if prompt:
                runner.run(conversation.ask(prompt))
            else:
                converse(conversation, runner)
        finally:
            runner.run(client.connection.aclose())
