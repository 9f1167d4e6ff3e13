"""Stop strings."""

from appliance.engine.output.markers import Markers


class StopStrings:
    """Passes text up to the first stop string to be completed, however the text is cut."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._markers = Markers(stops)
        self._held = ""
        self.found = False

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            self.found = True
            self._held = ""
            return text[: min(hits)[1]]
        sure = self._markers.undecided(text)
        self._held = text[sure:]
        return text[:sure]

    def flush(self) -> str:
        """What was held back as the possible start of a stop string."""
        held, self._held = self._held, ""
        return held
