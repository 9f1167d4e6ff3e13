"""Load and speed, for Prometheus and for the status."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from statistics import median

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from appliance.protocol.responses import Timings, Usage
from appliance.protocol.status import Load

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


class Metrics:
    def __init__(self) -> None:
        self._queued = self._running = 0
        self._latest: deque[tuple[Usage, float, float | None]] = deque(maxlen=50)
        self._registry = registry = CollectorRegistry()
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "lmsp_requests_queued": (
                "Requests not yet accepted by a backend",
                lambda: self._queued,
            ),
            "lmsp_requests_running": ("Requests that a backend works on", lambda: self._running),
            "lmsp_memory_bytes": ("Resident memory, with the workers'", _resident_bytes),
        }
        for name, (description, read) in gauges.items():
            Gauge(name, description, registry=registry).set_function(read)
        self._tokens = Counter(
            "lmsp_tokens", "Tokens; cached is part of input", ["model", "kind"], registry=registry
        )
        self._first_token = Histogram(
            "lmsp_first_token_seconds",
            "Wait for output",
            ["model"],
            registry=registry,
            buckets=_SECONDS,
        )
        self._rate = Histogram(
            "lmsp_tokens_per_second",
            "Speed of one answer",
            ["model"],
            registry=registry,
            buckets=_RATES,
        )

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], None]]:
        """Counts a request as queued and, once the function given is called, as running."""
        accepted = False

        def accept() -> None:
            nonlocal accepted
            if not accepted:
                accepted = True
                self._queued -= 1
                self._running += 1

        self._queued += 1
        try:
            yield accept
        finally:
            accept()
            self._running -= 1

    def observe(self, model: str, usage: Usage, timings: Timings) -> None:
        self._tokens.labels(model, "input").inc(usage.input_tokens)
        self._tokens.labels(model, "cached").inc(usage.cached_tokens)
        self._tokens.labels(model, "output").inc(usage.output_tokens)
        first_token = timings.start + timings.prompt
        self._first_token.labels(model).observe(first_token)
        rate = None
        if usage.output_tokens > 1 and timings.output > 0:
            rate = (usage.output_tokens - 1) / timings.output
            self._rate.labels(model).observe(rate)
        self._latest.append((usage, first_token, rate))

    def prometheus(self) -> bytes:
        return generate_latest(self._registry)

    def load(self) -> Load:
        rates = [rate for _, _, rate in self._latest if rate]
        waits = [wait for _, wait, _ in self._latest]
        read = sum(usage.input_tokens for usage, _, _ in self._latest)
        cached = sum(usage.cached_tokens for usage, _, _ in self._latest)
        return Load(
            queued=self._queued,
            running=self._running,
            tokens_per_second=median(rates) if rates else None,
            first_token_seconds=median(waits) if waits else None,
            cached_share=cached / read if read else None,
            memory=_resident_bytes(),
        )


def _resident_bytes() -> int:
    gateway = psutil.Process()
    total = 0
    for process in (gateway, *gateway.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
