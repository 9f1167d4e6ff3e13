"""One run: devices visit a live service while its workers are swapped and killed."""

import random
import re
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle

import psutil

from tests.soak import gauges
from tests.soak.ledger import RETENTION_SECONDS, Ledger
from tests.soak.visits import EMBEDDER, TASKS, VISITS, Device, lmsp_deletion, lmsp_task
from tests.support import models
from tests.support.lmsp import API
from tests.support.service import Service, wait_until

DEVICES = 4
CACHE_MIB = 32
# A kill would hide a leak, so this model's worker and the embedder's live through the whole run.
STEADY = "steady"
# There is room for one of these at a time.
SWAPPED = "small", "large"
CONFIG = f"""
retention_days = {RETENTION_SECONDS / 86400}
engine.disk_cache = "{CACHE_MIB}MiB"
memory.limit = "1650MB"
models.{STEADY} = {{ pin = true, context = 1024 }}
models.{EMBEDDER} = {{ pin = true }}
models.small.context = 1024
models.large.context = 1024
"""
_SAMPLE_SECONDS = 2
# A request that arrives this soon after a kill may still be sent to the dead worker.
_NOTICE_SECONDS = 5


@contextmanager
def appliance(folder):
    service = Service(folder, config=CONFIG)
    files = models.starter(), models.embedder(), models.starter(), models.larger()
    for name, file in zip((STEADY, EMBEDDER, *SWAPPED), files, strict=True):
        (service.models_dir / f"{name}.gguf").symlink_to(file)
    with service:
        yield service


class Soak:
    def __init__(self, service, *, seed, pause):
        """`pause` is the mean time between a device's visits, in seconds."""
        self.counts = Counter()
        self.faults = []
        self.samples = []
        self._service, self._seed, self._pause = service, seed, pause
        self._owner = service.owner()
        self._ledger = Ledger()
        self._gateway = psutil.Process(service.process.pid)
        self._lasting = {"gateway": self._gateway}
        self._swapped_in = SWAPPED[0]
        self._last_kill = 0
        self._over = threading.Event()

    @property
    def swaps(self):
        return self._service.log.count("needs the room")

    def run(self, until):
        for model in EMBEDDER, STEADY:
            self._owner.post(f"{API}/models/{model}/load").raise_for_status()
            (self._lasting[model],) = self._passing_workers()
        at_rest = self._gateway.num_fds()
        devices = [self._device(number) for number in range(DEVICES + 1)]
        with ThreadPoolExecutor(len(devices)) as pool:
            # A deletion empties its device's cache, so the others' caches are left to fill.
            users = [pool.submit(self._use, devices[0], VISITS | {lmsp_deletion: 2})]
            users += [pool.submit(self._use, device, VISITS) for device in devices[1:-1]]
            users.append(pool.submit(self._disturb, devices[-1]))
            try:
                self._watch(until)
            finally:
                self._over.set()
            for user in users:
                user.result()
        with self._noting_faults():
            self._ledger.audit(everything=True)
        for device in devices:
            device.close()
        with self._noting_faults():
            self._check_at_rest(at_rest)
        self._read_the_log()
        self.counts += self._ledger.counts

    def _device(self, number):
        return Device(self._service, self._ledger, random.Random(f"{self._seed}/{number}"))

    def _use(self, device, visits):
        """Each kind of visit comes once first, so that a short run has them all."""
        chance = device.chance
        first = chance.sample(list(visits), len(visits))
        while not self._over.wait(chance.expovariate(1 / self._pause)):
            (visit,) = [first.pop()] if first else chance.choices(list(visits), visits.values())
            spared = chance.random() < (0.7 if self._swapped_in == "small" else 0.95)
            self._visit(visit, device, STEADY if spared else self._swapped_in)

    def _disturb(self, device):
        for model in cycle(SWAPPED):
            self._swapped_in = model
            for meanwhile in ({}, {"meanwhile": self._kill}):
                self._visit(lmsp_task, device, model, **meanwhile)
                if self._over.wait(device.chance.uniform(2, 8) * self._pause):
                    return

    def _visit(self, visit, device, model, **arguments):
        began = time.monotonic()
        with self._noting_faults():
            try:
                visit(device, model, **arguments)
                self.counts[visit.__name__] += 1
            except Exception as error:
                struck = model != STEADY and self._last_kill > began - _NOTICE_SECONDS
                if visit in TASKS or not (struck and "it was killed" in str(error)):
                    raise
                self.counts["plain requests told of a kill"] += 1

    def _kill(self):
        for worker in self._passing_workers():
            self._last_kill = time.monotonic()
            with suppress(psutil.NoSuchProcess):
                worker.kill()
                self.counts["workers killed"] += 1

    def _passing_workers(self):
        workers = []
        for child in set(self._gateway.children()) - set(self._lasting.values()):
            with suppress(psutil.NoSuchProcess):
                if "appliance.engine" in child.cmdline():
                    workers.append(child)
        return workers

    def _watch(self, until):
        while not until():
            time.sleep(_SAMPLE_SECONDS)
            self.samples.append(gauges.sample(self._lasting, self._service.state_dir))
            with self._noting_faults():
                self._ledger.audit()

    def _check_at_rest(self, descriptors):
        def idle():
            load = self._owner.get(f"{API}/status").json()["load"]
            return load["queued"] == load["running"] == 0

        wait_until(idle, "the work of the dropped connections to stop")
        for model in SWAPPED:
            self._owner.post(f"{API}/models/{model}/unload").raise_for_status()
        lasting = len(self._lasting) - 1
        wait_until(lambda: len(self._gateway.children()) == lasting, "the other workers to end")
        wait_until(lambda: self._gateway.num_fds() <= descriptors, "descriptors to be closed")
        most = max(each["disk cache"] for each in self.samples)
        assert most <= CACHE_MIB, f"the disk cache reached {most:.1f} MiB"

    def _read_the_log(self):
        log = self._service.log
        self.counts["HTTP requests"] = log.count(" request method=")
        self.counts["models swapped out"] = self.swaps
        if not (self.swaps and self.counts["workers killed"]):
            self.faults.append("No model was swapped out, or no worker killed.")
        errors = re.findall(r"(?m)^.*\b(?:ERROR|Traceback|status=500)\b.*$", log)
        self.faults += [f"in the log: {line}" for line in errors if "it was killed" not in line]

    @contextmanager
    def _noting_faults(self):
        try:
            yield
        except Exception:
            self.faults.append(traceback.format_exc())
            print(self.faults[-1], flush=True)
