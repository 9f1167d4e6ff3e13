"""Puts the pieces of an upstream's stream together as a backend's batches."""

from dataclasses import dataclass, field

from pydantic_core import from_json

from appliance.backends.contract import Batch, Finish
from appliance.dialects.openai.outgoing.pieces import CallPiece, Piece, unreadable
from appliance.protocol.base import new_id
from appliance.protocol.errors import Problem
from appliance.protocol.events import Delta, ReasoningDelta, TextDelta, ToolCalled
from appliance.protocol.items import ToolCall
from appliance.protocol.json_text import json_object
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Logprob, StopReason, Usage

MAX_CALLS = 1024
# An upstream cannot carry on from a given token, so a record only says that there was output.
_RECORD = b"+"


@dataclass
class _Run:
    is_text: bool
    parts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Answer:
    def __init__(self, request: ResponseRequest) -> None:
        self.has_output = False
        self.stop_reason: StopReason | None = None
        self._request = request
        self._usage = Usage()
        self._runs: list[_Run] = []
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []
        self._calls: dict[int, _Call] = {}

    @property
    def pending(self) -> bool:
        return bool(self._runs)

    def add(self, piece: Piece) -> None:
        if piece.reasoning:
            self._run(is_text=False).parts.append(piece.reasoning)
        if piece.logprobs and (piece.text or not (piece.reasoning or piece.calls)):
            # A token that holds part of a character comes without text, and waits for it.
            self._logprobs += piece.logprobs
        if piece.text:
            run = self._run(is_text=True)
            run.parts.append(piece.text)
            run.logprobs += self._logprobs
            self._logprobs.clear()
            self._text.append(piece.text)
        for call in piece.calls:
            self._add_call(call)
        self.stop_reason = piece.stop_reason or self.stop_reason
        self._usage = piece.usage or self._usage

    def take(self) -> Batch:
        """What is new, with one event for each run of text or of reasoning."""
        events = [self._delta(run) for run in self._runs]
        self._runs.clear()
        return Batch(events, _RECORD if events else b"")

    def finish(self) -> Batch:
        """The last batch. Calls come only here, since until now any of them could have grown."""
        if self.stop_reason is None:
            raise Problem("upstream_error", "The upstream ended its answer before it was whole.")
        cut = self.stop_reason == "length"
        calls = self._whole_calls(cut=cut)
        if not (cut or calls):
            self._check_demands()
        events = [*self.take().events, *(ToolCalled(call=call) for call in calls)]
        stop_reason = "tool_calls" if calls and not cut else self.stop_reason
        return Batch(events, _RECORD if events else b"", Finish(stop_reason, self._usage))

    def _run(self, *, is_text: bool) -> _Run:
        self.has_output = True
        if not self._runs or self._runs[-1].is_text != is_text:
            self._runs.append(_Run(is_text))
        return self._runs[-1]

    def _delta(self, run: _Run) -> Delta:
        text, others = "".join(run.parts), self._request.logprobs
        if not run.is_text:
            return ReasoningDelta(delta=text)
        if others is None:
            return TextDelta(delta=text)
        for logprob in run.logprobs:
            logprob.top_logprobs.sort(key=lambda other: -other.logprob)
            del logprob.top_logprobs[others:]
        return TextDelta(delta=text, logprobs=run.logprobs)

    def _add_call(self, piece: CallPiece) -> None:
        index = -1 - len(self._calls) if piece.index is None else piece.index
        call = self._calls.setdefault(index, _Call())
        call.id, call.name = call.id or piece.id, call.name or piece.name
        call.arguments.append(piece.arguments)
        if len(self._calls) > MAX_CALLS:
            raise unreadable(f"more than {MAX_CALLS} tool calls")

    def _whole_calls(self, *, cut: bool) -> list[ToolCall]:
        whole: dict[str, ToolCall] = {}
        for call in self._calls.values():
            arguments = "".join(call.arguments).strip() or ("" if cut else "{}")
            if call.name and json_object(arguments) is not None:
                # Some templates want the server's own form of id back, so a usable one is kept.
                call_id = call.id if call.id and call.id not in whole else new_id("call")
                whole[call_id] = ToolCall(id=call_id, name=call.name, arguments=arguments)
            elif not cut:
                raise _invalid("a tool call whose arguments are not a JSON object")
        return list(whole.values())[: None if self._request.may_call_several else 1]

    def _check_demands(self) -> None:
        """A server may pass over a field that it does not know."""
        if self._request.must_call:
            raise _invalid("no tool call, though tool_choice demands one")
        if self._request.format.type != "text" and not self._request.prefill:
            try:
                from_json("".join(self._text), allow_inf_nan=False)
            except ValueError:
                raise _invalid("an answer that is not JSON") from None


def _invalid(what: str) -> Problem:
    return Problem("invalid_output", f"The upstream gave {what}. Try again, or use another model.")
