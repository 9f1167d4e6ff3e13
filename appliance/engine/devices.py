"""A one-shot worker that reports the processors, and the sandbox that this kernel allows."""

import os

from appliance.engine.messages import Devices
from appliance.engine.pipe import Pipe
from appliance.engine.sandbox import confine


def main() -> None:
    pipe = Pipe()
    wanted = os.environ["DEVICE"] != "cpu"
    protections = confine(readable=[], writable=[], gpu=wanted)
    # Only now, as these start threads.
    from appliance.engine.hardware import default_threads, why_no_gpu
    from appliance.engine.native import library

    gpus = list(library.gpus().values()) if wanted else []
    fault = why_no_gpu() if wanted and not gpus else ""
    pipe.send(Devices(gpus, fault, default_threads(), protections))


if __name__ == "__main__":
    main()
