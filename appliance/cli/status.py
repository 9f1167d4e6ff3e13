"""The box at a glance."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from appliance.cli.models import residence
from appliance.cli.output import print_json, print_table, relative, size
from appliance.cli.target import AsJson, Service, Url, run

if TYPE_CHECKING:
    from appliance.client import Client
    from appliance.protocol.status import Load


def status(as_json: AsJson = False, url: Url = None, service: Service = None) -> None:
    """Show the box's load, network and backends."""

    async def work(client: "Client") -> None:
        box = await client.status()
        if as_json:
            print_json(box)
            return
        facts = {
            "Service": {
                "name": box.service.name,
                "id": box.service.id,
                "version": box.service.version,
                "started": relative(box.started_at),
                "devices": box.devices,
            },
            "Load": _load(box.load),
            "Network": box.network,
            **{f"Backend {name}": facts for name, facts in box.backends.items()},
        }
        rows = list(_rows(facts, depth=0))
        if loaded := [one for one in await client.models() if one.state in {"loading", "loaded"}]:
            rows += [("Models", ""), *((f"  {model.id}", residence(model)) for model in loaded)]
        print_table([], rows)

    run(work, url, service)


def _load(load: "Load") -> dict[str, object]:
    speed, wait, cached = load.tokens_per_second, load.first_token_seconds, load.cached_share
    return {
        "requests": f"{load.running} running, {load.queued} queued",
        "memory": size(load.memory),
        "speed": None if speed is None else f"{speed:.0f} tokens a second",
        "first token": None if wait is None else f"{wait:.2f} s",
        "cached": None if cached is None else f"{cached:.0%} of prompt tokens",
    }


def _rows(facts: Mapping[str, object], depth: int) -> Iterator[tuple[str, str]]:
    """Backends and the network name their own facts, so any shape is laid out."""
    for key, value in facts.items():
        label = "  " * depth + key
        if isinstance(value, dict) and value:
            yield label, ""
            yield from _rows(value, depth + 1)
        elif value is not None:
            yield label, _worded(value)


def _worded(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | dict):
        return ", ".join(map(_worded, value)) or "none"
    return str(value)
