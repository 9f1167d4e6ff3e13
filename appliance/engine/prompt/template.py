"""A model's chat template, ready for any conversation."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from appliance.engine.output.families import has_known_calls, reasons
from appliance.engine.prompt.conversation import END_THINK, THINK, Turn
from appliance.engine.prompt.jinja import Program, TemplateFailure
from appliance.engine.prompt.marks import FOREIGN, PREFILL_END, marked_form, without_marks
from appliance.engine.prompt.messages import arrange
from appliance.engine.prompt.probing import needs_for_chat, needs_for_tools
from appliance.protocol.base import JsonObject

_TAIL_LENGTH = 400
_ANY_DATE = datetime(2000, 1, 1, tzinfo=UTC)
# What to ask for, in order, of a template that names only some efforts.
_EFFORTS: dict[bool | str, tuple[str, ...]] = {
    False: ("none", "no_think", "minimal", "low"),
    "low": ("low",),
    "medium": ("medium", "high"),
    "high": ("high",),
}


@dataclass(frozen=True)
class Rendering:
    text: str
    """Still with its marks."""
    tail: str


class ChatTemplate:
    """Making one, and rendering with it, raise `TemplateFailure`."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        self._source = source
        self._program = Program(source)
        self._constants = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        self.reasons = reasons(source)
        render = partial(self._run, date=_ANY_DATE)
        self._chat = needs_for_chat(render)
        self._with_tools = self._with_calls_only = replace(self._chat, general_tools=True)
        # A format of calls that the output's reader does not know would lose them.
        if has_known_calls(source):
            self._with_tools = needs_for_tools(render, self._chat, offered=True)
        self.native_tools = not self._with_tools.general_tools
        if self.native_tools:
            self._with_calls_only = needs_for_tools(render, self._chat, offered=False)
        self._switches = {setting: self._switch(setting) for setting in (True, *_EFFORTS)}

    def render(
        self,
        turns: list[Turn],
        tools: list[JsonObject],
        prefill: Turn | None,
        reasoning: bool | str | None,
        date: datetime,
    ) -> Rendering:
        needs = self._with_calls_only if any(turn.calls for turn in turns) else self._chat
        needs = self._with_tools if tools else needs
        switches = {} if reasoning is None else self._switches[reasoning]
        turns = _with_end_marked(turns)
        begun = prefill.text if prefill else ""
        thinks = self.reasons and without_marks(begun).lstrip().startswith(THINK)

        if prefill and (begun or prefill.reasoning) and not thinks:
            ended = replace(prefill, text=begun + PREFILL_END)
            variables = arrange([*turns, ended], tools, needs) | switches
            whole = self._run(variables | {"add_generation_prompt": False}, date)
            text, found, _ = whole.partition(PREFILL_END)
            if not found:
                raise TemplateFailure("it leaves out the message that `prefill` continues")
            own_marks = begun.count(FOREIGN)
            return Rendering(text, without_marks("".join(text.split(FOREIGN)[-own_marks - 1 :])))

        text = self._run(arrange(turns, tools, needs) | switches, date)
        tail = text.rpartition(FOREIGN)[2][-_TAIL_LENGTH:]
        opened = tail.rstrip().endswith(THINK)
        added = ""
        if thinks:
            added = _with_own_think_tags(begun.lstrip(), opened=opened)
        elif opened and reasoning is False:  # The template has no switch, so the thought is empty.
            added = f"\n{END_THINK}\n\n"
        return Rendering(text + added, without_marks(tail + added))

    def _run(self, variables: JsonObject, date: datetime) -> str:
        today = {"strftime_now": date.strftime, "date_string": date.strftime("%d %b %Y")}
        return self._program.run(self._constants | today | variables)

    def _switch(self, setting: bool | str) -> JsonObject:
        """The variables that families read for a request's `reasoning`."""
        on = bool(setting)
        switch: JsonObject = {"enable_thinking": on, "thinking": on}
        if not on:
            switch["thinking_budget"] = 0
        if self._names("disabled"):
            switch["thinking_mode"] = "enabled" if on else "disabled"
        efforts = _EFFORTS.get(setting, ()) if "reasoning_effort" in self._source else ()
        sample = arrange([Turn("user", "Hello")], [], self._chat)
        for effort in efforts:
            if self._names(effort) or effort == efforts[-1]:
                with suppress(TemplateFailure):
                    self._run(sample | switch | {"reasoning_effort": effort}, _ANY_DATE)
                    return switch | {"reasoning_effort": effort}
        return switch

    def _names(self, value: str) -> bool:
        return f"'{value}'" in self._source or f'"{value}"' in self._source


def _with_end_marked(turns: list[Turn]) -> list[Turn]:
    """Mark where the last message ends, since the tail is what follows the last mark."""

    def ended(text: str) -> str:
        kept = text.rstrip()
        return kept + FOREIGN + text[len(kept) :] if kept else text

    for index in reversed(range(len(turns))):
        turn = turns[index]
        if turn.role != "system" and any(text.strip() for text in (turn.text, *turn.results)):
            calls = [replace(c, result=c.result and ended(c.result)) for c in turn.calls]
            marked = replace(turn, text=ended(turn.text), calls=calls)
            return [*turns[:index], marked, *turns[index + 1 :]]
    return turns


def _with_own_think_tags(prefill: str, *, opened: bool) -> str:
    """A prefill may open the model's reasoning and close it. No other marker in it counts."""
    for tag, written in ((THINK, "" if opened else THINK), (END_THINK, END_THINK)):
        prefill = marked_form(tag).sub(written, prefill, count=1)
    return prefill.lstrip("\n")
