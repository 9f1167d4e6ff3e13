"""A one-shot worker that reports the processors, and the sandbox that this kernel allows."""

from appliance.engine.messages import Devices
from appliance.engine.pipe import Pipe
from appliance.engine.sandbox import confine


def main() -> None:
    pipe = Pipe()
    protections = confine(readable=[], writable=[], gpu=True)
    # Only now, as these start threads.
    from appliance.engine.hardware import default_threads, why_no_gpu
    from appliance.engine.native import library

    gpus = list(library.gpus().values())
    pipe.send(Devices(gpus, "" if gpus else why_no_gpu(), default_threads(), protections))


if __name__ == "__main__":
    main()
