"""The one-shot worker that inspects or hashes model files."""

import hashlib
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from appliance.engine.inspect.messages import Facts, Hash, Hashed, Inspect, Subject
from appliance.engine.pipe import Pipe
from appliance.engine.sandbox import confine

# No weights are read, so a file that needs more than this is lying.
_MEMORY_LIMIT = 4 * 2**30


def main() -> None:
    pipe = Pipe()
    order: Inspect | Hash = pipe.receive(Decoder(Inspect | Hash))
    if isinstance(order, Hash):
        os.nice(19)
        _confine([order.file])
        pipe.send(Hashed(_digest(order.file)))
        return
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    _confine(file for subject in order.subjects for file in subject.files)
    for subject in order.subjects:
        pipe.send(_inspected(subject))


def _inspected(subject: Subject) -> Facts:
    # Imported late: the libraries may start threads, which must not precede the sandbox, and a
    # file that is still being copied comes here again and again without needing llama.cpp.
    from appliance.engine.inspect.header import Faulty, header_of

    try:
        header = header_of(subject.files)
        from appliance.engine.inspect.facts import facts_of

        facts = facts_of(subject, header)
    except Faulty as fault:
        return Facts(fault=str(fault))
    return replace(
        facts, digests=tuple(map(_digest, subject.files if subject.with_digests else ()))
    )


def _confine(files: Iterable[str]) -> None:
    confine([path for path in map(Path, files) if path.is_file()], [], gpu=False)


def _digest(path: str) -> str | None:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


if __name__ == "__main__":
    main()
