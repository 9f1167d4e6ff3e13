"""A model's worker. It lives until the gateway kills it or closes the pipe."""

from pathlib import Path

from msgspec.msgpack import Decoder

from appliance.engine.messages import Load
from appliance.engine.pipe import Pipe
from appliance.engine.sandbox import confine


def main() -> None:
    pipe = Pipe()
    load = pipe.receive(Decoder(Load))
    files = [Path(name) for name in (*load.files, load.projector) if name]
    protections = confine(filter(Path.exists, files), writable=[], gpu=load.device != "cpu")
    from appliance.engine.worker import serve  # Only now, as it starts threads.

    serve(pipe, load, protections)


if __name__ == "__main__":
    main()
