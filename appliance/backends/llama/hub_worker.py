"""The one-shot process that talks to the hub. It has the network, and parses no model.

Killing it stops a pull at once, and the gateway never grows by the hub's library.
"""

import time
from pathlib import Path
from typing import Literal

from msgspec.msgpack import Decoder

from appliance.backends.llama.hub_messages import Download, Downloaded, Progress, Resolve, Resolved
from appliance.engine.messages import Failed
from appliance.engine.pipe import Pipe
from appliance.models.hub import Hub
from appliance.models.pulled import volume_problem
from appliance.protocol.errors import Problem

_REPORT_SECONDS = 0.25


def main() -> None:
    pipe = Pipe()
    order = pipe.receive(Decoder(Resolve))
    reported = 0.0

    def report(stage: Literal["downloading", "verifying"], completed: int) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            reported = time.monotonic()
            pipe.send(Progress(stage, completed))

    try:
        hub = Hub(order.url, order.token)
        plan = hub.plan(order.name)
        pipe.send(Resolved(plan))
        workspace = Path(pipe.receive(Decoder(Download)).workspace)
        try:
            hub.download(plan, workspace, report)
        except OSError as error:
            raise volume_problem(error, workspace.parents[1]) from None
        pipe.send(Downloaded())
    except Problem as problem:
        pipe.send(Failed.of(problem))


if __name__ == "__main__":
    main()
