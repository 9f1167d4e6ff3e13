"""The way from a request to a prompt."""

from datetime import datetime

from appliance.engine.native.vision import Projector
from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.prompt.chat import Chat
from appliance.engine.prompt.jinja import TemplateFailure
from appliance.engine.prompt.marks import escape_marks, without_marks
from appliance.engine.prompt.prompt import Prompt
from appliance.engine.prompt.template import ChatTemplate
from appliance.engine.prompt.tokenizer import Tokenizer, TooLong
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest


class Prompter:
    """One for each model. Any thread may use it."""

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, projector: Projector | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._projector = projector if projector and projector.sees_images else None
        self._tokenizer = Tokenizer(vocabulary)
        self._template: ChatTemplate | None = None
        self.chat_fault: str | None = None
        """Why the model cannot chat, if it cannot."""
        self._fault_code = "template_error" if template else "unsupported"
        if not template:
            self.chat_fault = "The model has no chat template"
        else:
            bos, eos = (self._text_of(token) for token in (vocabulary.bos, vocabulary.eos))
            try:
                self._template = ChatTemplate(template, bos, eos)
            except TemplateFailure as failure:
                self.chat_fault = f"The model's chat template is of no use ({failure})"
        self.native_tools = self._template is not None and self._template.native_tools
        """Whether tools go in the template's own format, or else in the general one."""

    def build(
        self, request: ResponseRequest, date: datetime, context_length: int, owner: str
    ) -> Prompt:
        """Raises `Problem`. Text that the same `owner` has sent lately is not tokenised again."""
        try:
            if isinstance(request.input, str) and request.is_completion:
                prompt = self._complete(request, request.input, context_length, owner)
            else:
                prompt = self._chat(request, date, context_length, owner)
            if len(prompt.tokens) >= context_length:
                raise TooLong(str(len(prompt.tokens)))
        except TooLong as excess:
            raise _too_long(request, str(excess), context_length) from None
        except TemplateFailure as failure:
            cause = without_marks(str(failure)).rstrip(".")
            raise Problem(
                "template_error",
                f"The model's chat template failed on this request: {cause}. "
                "Change the request, or have the owner set the model's `template_file`.",
            ) from None
        if not prompt.tokens or prompt.tokens[-1] < 0:
            raise Problem("invalid_request", "The prompt must end in some text.", param="input")
        return prompt

    def forget(self) -> None:
        """Erase the text that is remembered, whoever sent it."""
        self._tokenizer.forget()

    def _complete(self, request: ResponseRequest, text: str, context: int, owner: str) -> Prompt:
        def tokenize(text: str) -> list[int]:
            self._tokenizer.refuse_hopeless([text], context)
            marked = escape_marks(text) if request.raw else self._tokenizer.mark(text)
            self._tokenizer.refuse_hopeless([marked], context)  # Escaping can lengthen it.
            return self._tokenizer.tokenize(marked, owner)

        tokens = tokenize(text)
        if request.suffix is not None:
            if not (infill := self._vocabulary.infill):
                raise Problem(
                    "unsupported",
                    "This model cannot fill in the middle. Leave out `suffix`, or use a model "
                    "with the `infill` capability.",
                    param="suffix",
                )
            tokens = [
                infill.prefix,
                *tokens,
                infill.suffix,
                *tokenize(request.suffix),
                infill.middle,
            ]
        return Prompt(self._tokenizer.with_one_bos(tokens))

    def _chat(self, request: ResponseRequest, date: datetime, context: int, owner: str) -> Prompt:
        if not self._template:
            raise Problem(
                self._fault_code,
                f"{self.chat_fault}. Have the owner set the model's `template_file`, or send the "
                "whole prompt as text, with `raw`.",
                param="model",
            )
        if not self._projector and request.images:
            raise Problem(
                "unsupported",
                "The request holds an image, and this model reads only text. Leave the image out, "
                "or use a model with the `vision` capability.",
                param="input",
            )
        chat = Chat(self._template, self._tokenizer, self._projector, request, date, context, owner)
        return chat.prompt()

    def _text_of(self, token: int | None) -> str:
        return "" if token is None else self._vocabulary.piece(token).decode(errors="replace")


def _too_long(request: ResponseRequest, tokens: str, context_length: int) -> Problem:
    if request.is_completion:
        advice = "Shorten it"
    elif request.truncation == "auto":
        advice = (
            "`truncation` keeps the system turns, the tools and the last turn, so shorten those"
        )
    else:
        advice = (
            'Shorten it, or set `truncation` to "auto", in the request or in the owner\'s settings '
            "for the model, to drop the oldest turns"
        )
    return Problem(
        "context_length_exceeded",
        f"The prompt has {tokens} tokens, and the model's context holds {context_length}, answer "
        f"included. {advice}.",
        param="input",
    )
