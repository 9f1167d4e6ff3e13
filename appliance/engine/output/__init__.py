"""From sampled token ids to protocol deltas: characters, reasoning, calls, stops and grammars."""

from appliance.engine.output.answer import Answer
from appliance.engine.output.families import has_known_calls, reasons
from appliance.engine.output.reader import Reader

__all__ = ["Answer", "Reader", "has_known_calls", "reasons"]
