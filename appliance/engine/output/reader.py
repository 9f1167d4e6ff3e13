"""What is worked out once for a model."""

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output.answer import Answer
from appliance.protocol.requests import ResponseRequest


class Reader:
    """Thread-safe. `start` may compile a grammar, so call it where prompts are built."""

    def __init__(self, vocabulary: Vocabulary, template: str | None, native_tools: bool) -> None:
        self._vocabulary = vocabulary

    def start(self, request: ResponseRequest, prompt_tail: str) -> Answer:
        return Answer(self._vocabulary, request.stop_strings)
