"""The one-shot worker that converts a checkpoint."""

import errno
from pathlib import Path

from msgspec.msgpack import Decoder

from appliance.engine.convert.messages import Convert, Converted, Converting
from appliance.engine.pipe import Pipe
from appliance.engine.sandbox import confine


def main() -> None:
    pipe = Pipe()
    order = pipe.receive(Decoder(Convert))
    confine([Path(order.folder)], [Path(order.target).parent], gpu=False)
    # Their libraries may start threads.
    from appliance.engine.convert.checkpoint import Unconvertible
    from appliance.engine.convert.export import convert

    try:
        convert(order, lambda completed, total: pipe.send(Converting(completed, total)))
        pipe.send(Converted())
    except Unconvertible as reason:
        pipe.send(Converted(refusal=str(reason)))
    except OSError as error:
        # numpy reports a full disk as a short write, without a number.
        pipe.send(Converted(errno=error.errno or errno.ENOSPC))


if __name__ == "__main__":
    main()
