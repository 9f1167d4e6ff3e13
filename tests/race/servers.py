"""The contenders: the appliance on its defaults, and each peer on its defaults and tuned."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil

from tests.race.client import chat, embed
from tests.support.llama_source import cached, llama_cpp_source
from tests.support.service import Service, free_port, wait_until

LLAMA_SERVER = (
    "llama-server",
    "llama-server -np 8 -kvu -fa off",
    "llama-server -c 32768 -np 8 -b 256",
    "llama-server -fa off --spec-default",
)
OLLAMA = {"ollama": {}, "ollama NUM_PARALLEL=4": {"OLLAMA_NUM_PARALLEL": "4"}}


class Server:
    token = "none"
    embeds = False

    def __enter__(self):
        self.start()
        self.warm_up()
        return self

    def __exit__(self, *_):
        self.stop()

    def warm_up(self):
        """Loading the model is not part of any workload."""
        if self.embeds:
            embed(self, ["warm"])
        else:
            chat(self, [{"role": "user", "content": "Say hello."}], 8)

    def restart(self):
        self.stop()
        self.__enter__()

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


class Appliance(Server):
    name = "appliance"

    def __init__(self, folder, model, *, embeds=False):
        self.embeds = embeds
        config = f'models."{model.stem}".aliases = ["{"embedder" if embeds else "chat"}"]'
        self.service = Service(folder / "appliance", models=[model], config=config)
        self.port = self.service.port
        self.token = None

    def start(self):
        self.process = self.service.start().process
        self.token = self.token or self.service.token()

    def stop(self):
        self.service.stop()


class Peer(Server):
    def __init__(self, name, folder, command, env, health):
        self.name, self.port = name, free_port()
        self._log = folder / f"{self.port}.log"
        self._command, self._env, self._health = command, env, health

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command(), env=os.environ | self._env(), stdout=log, stderr=log
            )

        def healthy():
            assert self.process.poll() is None, self._log.read_text()[-2000:]
            with suppress(httpx2.TransportError):
                url = f"http://127.0.0.1:{self.port}{self._health}"
                return httpx2.get(url, verify=False, trust_env=False).is_success

        wait_until(healthy, self.name, seconds=600)

    def stop(self):
        self.process.terminate()
        self.process.wait()


class LlamaServer(Peer):
    def __init__(self, name, folder, model, binary, *, embeds=False):
        self.embeds = embeds
        flags = [*name.split()[1:], *(["--embeddings"] if embeds else [])]
        super().__init__(
            name,
            folder,
            lambda: [binary, "-m", model, "--host", "127.0.0.1", "--port", str(self.port), *flags],
            dict,
            "/health",
        )


class Ollama(Peer):
    def __init__(self, name, folder, model, binary, *, embeds=False, context=None):
        self.embeds = embeds
        self._binary, self._modelfile = binary, folder / "Modelfile"
        self._modelfile.write_text(f"FROM {model}\n")
        env = {
            "HOME": str(folder),
            "OLLAMA_MODELS": str(folder / "ollama"),
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
            **OLLAMA[name],
            **({"OLLAMA_CONTEXT_LENGTH": str(context)} if context else {}),
        }
        super().__init__(
            name,
            folder,
            lambda: [binary, "serve"],
            lambda: env | {"OLLAMA_HOST": f"127.0.0.1:{self.port}"},
            "/",
        )

    def start(self):
        super().start()
        create = ["create", "embedder" if self.embeds else "chat", "-f", self._modelfile]
        env = os.environ | self._env()
        subprocess.run([self._binary, *create], env=env, check=True, capture_output=True)


def llama_server_binary():
    """Built from the llama.cpp that the appliance runs, so that both have the same kernels."""

    def build(scratch):
        print("Building llama-server: about 8 minutes on two cores, once.", flush=True)
        off = ("USE_PREBUILT_UI", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES")
        options = [f"-DLLAMA_{option}=OFF" for option in off] + ["-DCMAKE_BUILD_TYPE=Release"]
        options += ["-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON", *os.environ.get("CMAKE_ARGS", "").split()]
        subprocess.run(["cmake", "-S", llama_cpp_source(), "-B", scratch, *options], check=True)
        target = ["--target", "llama-server", "--parallel", str(os.cpu_count())]
        subprocess.run(["cmake", "--build", scratch, *target], check=True)
        return scratch / "bin"

    return cached(f"llama-server-{llama_cpp_source().parents[1].name}", build) / "llama-server"


def ollama_binary():
    """The one on PATH, or else conda-forge's if micromamba is there to fetch it."""
    if found := shutil.which("ollama"):
        return Path(found)
    if not shutil.which("micromamba"):
        return None

    def fetch(scratch):
        create = ["create", "-y", "-p", scratch / "env", "-c", "conda-forge", "ollama=*=cpu*"]
        subprocess.run(["micromamba", *create], check=True)
        return scratch / "env"

    return cached("ollama", fetch) / "bin" / "ollama"


def settle(servers):
    """Wait until no contender is busy, so that none works in the background of another's turn."""

    def used():
        total = 0
        for process in (process for server in servers for process in server.processes()):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    before = None
    while before is None or used() - before > 0.015:
        before = used()
        time.sleep(0.15)
