"""The terms in which a family's output is described. The parser and the grammar both follow them.

Markers are written with the whitespace that the model was trained on. A grammar holds the model
to exactly that, and the parser takes any whitespace in its place.
"""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field


@dataclass(frozen=True)
class Json:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class Envelope:
    """One JSON object holds the name and the arguments."""

    key: str = "arguments"
    listed: bool = False
    """All the calls stand in one array."""


@dataclass(frozen=True)
class Pythonic:
    """`(key="value")`. With no name in the head, a list holds all the calls: `[name(...), ...]`."""


@dataclass(frozen=True)
class Quoted:
    """An object with bare, sorted keys, whose strings stand unescaped between two `quote`s."""

    quote: str


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags: a string as it is, any other value as JSON."""

    open: str
    """With `{key}`, and with `{kind}` if the model states the value's type."""
    close: str
    padding: str = ""
    """Stands on both sides of the value."""
    gap: str = ""
    """Follows each argument."""
    kinds: Mapping[str, str] = field(default_factory=dict, hash=False)
    """`{kind}` by JSON type."""
    escapes: Mapping[str, str] = field(default_factory=dict, hash=False)
    """How characters of a key are written."""

    def written(self, key: str) -> str:
        return key.translate(str.maketrans(dict(self.escapes)))


@dataclass(frozen=True)
class Calls:
    """One way to write calls. Each is `start`, `head`, the arguments and `end`."""

    start: str
    head: str
    """With `{name}`, and perhaps a `{number}` or an `{id}`, which are not kept."""
    arguments: Json | Envelope | Pythonic | Quoted | Tagged | None
    end: str = ""
    separator: str | None = ""
    """Stands between two calls. None if a turn holds only one."""
    section: tuple[str, str] = ("", "")
    """Encloses all the calls."""
    lead: str = ""
    """Comes first when no text precedes the calls."""
    bare: str = ""
    """At the start of an answer `start` may be left out, and the call then begins with this."""

    @property
    def openers(self) -> list[str]:
        """The markers that announce calls, outermost first."""
        return [marker for text in (self.section[0], self.start) if (marker := text.strip())]


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    then: str = ""
    """Follows `close`, before the answer or a call."""
    anywhere: bool = False
    """It may open after answer text too. Not for markers that an answer might mention."""


@dataclass(frozen=True)
class Headers:
    """The output is a series of messages, each with a header that says what it is."""

    starts: tuple[str, ...]
    first: str
    """Starts a header only at the start of the output, where the prompt has begun one."""
    end: str
    recipient: str
    """A pattern that finds the name of the tool that the message calls."""
    reasoning: str
    """A pattern that finds a message of reasoning."""
    answer: str
    """The header of the answer."""


@dataclass(frozen=True)
class Family:
    name: str
    signs: tuple[str, ...]
    """Patterns that are all found in the source of the family's templates."""
    calls: tuple[Calls, ...]
    """Every form that is read. The first is the one that a grammar asks for."""
    reasoning: tuple[Reasoning, ...] = ()
    padding: str = ""
    """Characters that the template puts between the answer's text and the markers."""
    framing: tuple[str, ...] = ()
    """Markers that end reasoning and otherwise mean nothing."""
    headers: Headers | None = None

    @property
    def strings(self) -> list[str]:
        """Every marker of the description, among its other strings."""
        return list(_strings(astuple(self)))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _strings(part)
