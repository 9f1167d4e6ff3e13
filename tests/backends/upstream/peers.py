"""Real runtimes to stand behind the appliance, each on a port and in a folder of its own."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil

from tests.race.servers import Peer
from tests.support.needs import require

CONTEXT = 512


class RealPeer(Peer):
    def warm_up(self):
        """Loading is part of what is tested."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def settings(self, name):
        return {"name": name, "kind": self.kind, "url": self.url}

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def _program(name):
    require(shutil.which(name), f"{name} on PATH (conda-forge has it)")
    return shutil.which(name)


class LlamaServer(RealPeer):
    kind = "openai"

    def __init__(self, folder, *flags, context=CONTEXT):
        program = _program("llama-server")
        flags = ["--offline", "--host", "127.0.0.1", "-t", 1, "-c", context, *flags]
        super().__init__(
            "llama-server",
            folder,
            lambda: [program, *map(str, flags), "--port", str(self.port)],
            lambda: {"LLAMA_CACHE": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "cache")},
            "/health",
        )


class Ollama(RealPeer):
    kind = "ollama"

    def __init__(self, folder):
        self._program, self._folder = _program("ollama"), folder
        env = {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
        env["OLLAMA_MODELS"] = str(folder / "ollama")
        super().__init__(
            "ollama",
            folder,
            lambda: [self._program, "serve"],
            lambda: env | {"OLLAMA_HOST": self.url},
            "/",
        )

    def create(self, name, file, more=""):
        modelfile = self._folder / "Modelfile"
        modelfile.write_text(f"FROM {file}\nPARAMETER num_thread 1\n{more}")
        command = [self._program, "create", name, "-f", modelfile]
        subprocess.run(command, env=os.environ | self._env(), check=True, capture_output=True)
