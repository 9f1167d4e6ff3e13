"""The way from a request to a prompt."""

from datetime import datetime

from jinja2.sandbox import ImmutableSandboxedEnvironment

from appliance.engine.native.vision import Projector
from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.prompt.prompt import Prompt
from appliance.protocol.items import Message, text_of
from appliance.protocol.requests import ResponseRequest


class Prompter:
    """One for each model. Any thread may use it."""

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, projector: Projector | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._template = ImmutableSandboxedEnvironment().from_string(template or "")
        self.chat_fault: str | None = None
        """Why the model cannot chat, if it cannot."""
        self.native_tools = False
        """Whether tools go in the template's own format, or else in the general one."""

    def build(self, request: ResponseRequest, date: datetime, context_length: int) -> Prompt:
        messages = [
            {"role": item.role, "content": text_of(item.content)}
            for item in request.items
            if isinstance(item, Message)
        ]
        text = self._template.render(messages=messages, add_generation_prompt=True)
        return Prompt(self._vocabulary.tokenize(text, controls=True))
