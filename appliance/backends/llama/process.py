"""A worker process as the gateway sees it: a clean start, messages both ways, and its end."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections.abc import Mapping
from contextlib import suppress
from typing import Self, TypeVar

import msgspec

from appliance.engine.messages import CHUNK_BYTES, LENGTH, Devices, frame
from appliance.protocol.errors import Problem

T = TypeVar("T")

_LONGEST_MESSAGE = 2**28
_LAST_WORDS = 600
# What the loader and the GPU drivers read. Nothing else is passed on: it might be a secret.
_PASSED_ON = (
    *("LD_LIBRARY_PATH", "LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB", "PYTHONPATH", "TZ"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("GGML_", "VK_", "MESA_", "RADV_"),
)
_FIXED = {
    "PATH": os.defpath,
    "PYTHONUTF8": "1",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would spin beside llama.cpp's.
    "MALLOC_ARENA_MAX": "1",  # What one thread has freed then serves the others.
    # Huge pages, as every token reads all the weights; and large blocks are given back when freed.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=131072",
    "GGML_NO_BACKTRACE": "1",  # It would start a debugger.
}


class Process:
    """The module's side is `engine.pipe.Pipe`. Always `close` it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self.pid = process.pid
        self._process = process
        self._input = process.stdin
        self._output = process.stdout
        self._errors = asyncio.create_task(_tail(process.stderr))

    @classmethod
    async def start(cls, module: str, environment: Mapping[str, str] = {}) -> Self:
        passed = {name: text for name, text in os.environ.items() if name.startswith(_PASSED_ON)}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env={**passed, **_FIXED, **environment},
            limit=2 * CHUNK_BYTES,
            start_new_session=True,  # Ctrl-C is for the gateway, which stops workers in order.
        )
        return cls(process)

    def send(self, message: msgspec.Struct) -> None:
        """Never waits. A worker that has ended is noticed by `receive`."""
        if not self._input.is_closing():
            self._input.write(frame(message))

    async def drain(self) -> None:
        """Wait until the worker has taken most of what was sent."""
        with suppress(ConnectionError):
            await self._input.drain()

    async def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T:
        """Raises `backend_crashed`, with the cause, once the worker has ended or sends nonsense."""
        try:
            (length,) = LENGTH.unpack(await self._output.readexactly(LENGTH.size))
            if length <= _LONGEST_MESSAGE:
                return decoder.decode(await self._output.readexactly(length))
        except asyncio.IncompleteReadError:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._process.wait()
            await self.close()
            raise crashed(await self._cause()) from None
        except msgspec.DecodeError:
            pass
        await self.close()
        raise crashed("it sent a malformed message")

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def close(self) -> None:
        self.kill()
        self._input.close()
        await self._process.wait()

    async def _cause(self) -> str:
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"{cause}: {await self._errors}".removesuffix(": ")


def crashed(cause: str) -> Problem:
    return Problem("backend_crashed", f"The model's worker ended ({cause}). Try again.")


async def find_devices(device: str) -> Devices:
    """Asks a one-shot worker, as only a worker may load the GPU's driver. For "cpu" none does."""
    process = await Process.start("appliance.engine.devices", {"DEVICE": device})
    try:
        return await process.receive(msgspec.msgpack.Decoder(Devices))
    finally:
        await process.close()


async def _tail(stream: asyncio.StreamReader) -> str:
    tail = b""
    while more := await stream.read(2**16):
        tail = (tail + more)[-_LAST_WORDS:]
    return " ".join(tail.decode(errors="replace").split())
