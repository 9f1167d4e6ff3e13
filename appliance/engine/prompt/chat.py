"""One chat request on its way through the template, the tokenizer and the projector."""

from dataclasses import dataclass
from datetime import datetime

from appliance.engine.native.vision import Projector
from appliance.engine.prompt.conversation import Conversation, Turn
from appliance.engine.prompt.images import Picture, PlacedPicture
from appliance.engine.prompt.marks import split_at_images
from appliance.engine.prompt.prompt import ImageSpan, Prompt
from appliance.engine.prompt.template import ChatTemplate
from appliance.engine.prompt.tokenizer import Tokenizer, TooLong
from appliance.engine.prompt.truncation import latest_turns
from appliance.protocol.items import Message, ToolResult, text_of
from appliance.protocol.requests import ResponseRequest


@dataclass
class Chat:
    template: ChatTemplate
    tokenizer: Tokenizer
    projector: Projector | None
    request: ResponseRequest
    date: datetime
    context_length: int
    owner: str

    def __post_init__(self) -> None:
        # Marking a text takes several times its size, so a huge one is refused before that.
        self.tokenizer.refuse_hopeless(_texts_that_stay(self.request), self.context_length)
        self._conversation = Conversation(self.request, self.tokenizer, self.template.reasons)
        self._pictures: dict[int, PlacedPicture] = {}

    def prompt(self) -> Prompt:
        turns = self._conversation.turns
        if self.request.truncation == "auto":
            turns = latest_turns(turns, self.context_length, self._fits)
        prompt = self._prompt_of(turns)
        if len(prompt.tokens) < self.context_length:
            # A damaged file is refused before the answer starts. Older ones have been read before.
            for index, placed in self._pictures.items():
                if index >= self._conversation.answered_images:
                    placed.picture.pixels()
        return prompt

    def _fits(self, turns: list[Turn]) -> bool:
        context = self.context_length
        room_to_answer = min(self.request.max_output_tokens or context // 8, context // 4)
        try:
            return len(self._prompt_of(turns).tokens) + room_to_answer <= context
        except TooLong:
            return False

    def _prompt_of(self, turns: list[Turn]) -> Prompt:
        conversation = self._conversation
        texts = [text for turn in turns for text in turn.texts]
        self.tokenizer.refuse_hopeless(texts, self.context_length)
        rendering = self.template.render(
            turns, conversation.tools, conversation.prefill, self.request.reasoning, self.date
        )
        self.tokenizer.refuse_hopeless([rendering.text], self.context_length)
        tokens: list[int] = []
        spans: list[ImageSpan] = []
        for piece in split_at_images(rendering.text):
            if isinstance(piece, str):
                text = self.tokenizer.tokenize(piece, self.owner)
                tokens += text if tokens else self.tokenizer.with_one_bos(text)
            elif len(tokens) < self.context_length:
                self._picture(piece).append_to(tokens, spans)
            else:
                raise TooLong(f"more than {len(tokens)}")
        return Prompt(tokens, rendering.tail, spans)

    def _picture(self, index: int) -> PlacedPicture:
        if index not in self._pictures:
            assert self.projector
            picture = Picture(self._conversation.images[index].data, number=index + 1)
            self._pictures[index] = PlacedPicture(picture, self.projector)
        return self._pictures[index]


def _texts_that_stay(request: ResponseRequest) -> list[str]:
    """Those that neither truncation nor a template leaves out."""
    items = request.items[-1:] if request.truncation == "auto" else request.items
    return [request.instructions or ""] + [
        text_of(item.content)
        for item in items
        if isinstance(item, ToolResult) or (isinstance(item, Message) and item.role != "assistant")
    ]
