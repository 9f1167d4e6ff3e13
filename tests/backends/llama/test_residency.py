"""The policy alone, with workers that hold no model."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from appliance.backends.llama.fitting import Capacity, Demand
from appliance.backends.llama.residency import Residency
from appliance.protocol.errors import Problem


def model(name, size, **more):
    """Embedders take no memory for parking, which keeps the sums plain."""
    return Demand(name, fixed=size, per_token=0, context=512, embeds=True, **more)


A, B, C, LARGE = model("a", 40), model("b", 40), model("c", 40), model("large", 90)


async def turns(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


class Box:
    def __init__(self, idle_seconds=600):
        self.residency = Residency(lambda: Capacity(100), idle_seconds)
        self.workers, self.loads, self.faults = [], [], []
        self.requests = []  # The loop holds a task only weakly.
        self.loading = asyncio.Event()
        self.loading.set()

    @property
    def loaded(self):
        return {worker.name for worker in self.workers}

    def lease(self, demand, keep_alive=None):
        async def start(grant):
            self.loads.append(demand.model)
            await self.loading.wait()
            if demand.model == "broken":
                raise Problem("load_failed", "It is broken.")
            return Worker(self, demand.model, grant.size)

        return self.residency.lease(demand, start, keep_alive)

    async def use(self, demand, keep_alive=None, until=None):
        async with self.lease(demand, keep_alive) as worker:
            worker.users += 1
            try:
                await (until or turns(2))
            finally:
                worker.users -= 1
        await turns(8)

    async def begin(self, demand):
        """A request that lasts until the returned task is cancelled."""
        request = asyncio.create_task(self.use(demand, until=asyncio.Future()))
        self.requests.append(request)
        await turns()
        return request


class Worker:
    def __init__(self, box, name, size):
        self.box, self.name, self.size, self.users = box, name, size, 0
        self.ended = asyncio.Event()
        box.workers.append(self)
        if sum(worker.size for worker in box.workers) > 100:
            box.faults.append(f"{name} was loaded without room")

    async def stop(self):
        if self.users:
            self.box.faults.append(f"{self.name} was stopped under a request")
        await turns(3)
        self.crash()

    def crash(self):
        if not self.ended.is_set():
            self.box.workers.remove(self)
            self.ended.set()


async def end(request):
    request.cancel()
    await turns()


@pytest.fixture
async def box():
    box = Box()
    yield box
    assert box.faults == []
    await box.residency.close()
    assert box.workers == []


async def test_requests_that_arrive_together_share_one_load(box):
    await asyncio.gather(*(box.use(A) for _ in range(5)))
    assert (box.loads, box.loaded) == (["a"], {"a"})


async def test_the_model_that_has_been_idle_longest_makes_room(box):
    for demand in (A, B, A, C):
        await box.use(demand)
    assert box.loaded == {"a", "c"}


async def test_a_small_model_stays_when_the_large_one_has_to_go_anyway(box):
    for demand in (model("small", 10), LARGE, A):
        await box.use(demand)
    assert box.loaded == {"small", "a"}


async def test_an_idle_model_goes_before_a_busy_one(box):
    await box.begin(A)
    await box.use(B)
    await box.use(C)
    assert box.loaded == {"a", "c"}


async def test_a_request_waits_for_a_busy_model_and_is_not_overtaken(box):
    busy = await box.begin(A)
    large, later = await box.begin(LARGE), await box.begin(A)
    assert (box.loaded, box.workers[0].users) == ({"a"}, 1)
    await end(busy)
    assert box.loaded == {"large"}
    await end(large)
    assert (box.loaded, later.done()) == ({"a"}, False)


async def test_a_request_that_gives_up_waiting_holds_nobody_back(box):
    await box.begin(A)
    large, _ = await box.begin(LARGE), await box.begin(A)
    await end(large)
    assert (box.loads, box.workers[0].users) == (["a"], 2)


async def test_models_that_do_not_fit_together_do_not_swap_for_every_request(box):
    await asyncio.gather(*(box.use(demand) for demand in (A, LARGE) * 5))
    assert box.loads == ["a", "large", "a"]


async def test_a_pinned_model_leaves_only_when_it_is_unloaded(box):
    await box.use(replace(A, pinned=True), keep_alive=0)
    with pytest.raises(Problem) as refusal:
        await box.use(LARGE)
    assert (refusal.value.code, box.loaded) == ("insufficient_memory", {"a"})
    await box.residency.unload("a")
    await box.use(LARGE)
    assert box.loaded == {"large"}


async def test_a_model_that_cannot_fit_evicts_nobody(box):
    await box.use(A)
    with pytest.raises(Problem, match="huge needs"):
        await box.use(model("huge", 101))
    assert box.loaded == {"a"}


async def test_keep_alive_zero_unloads_after_the_last_request(box):
    busy = await box.begin(A)
    await box.use(A, keep_alive=0)
    assert box.loaded == {"a"}
    await end(busy)
    assert box.loaded == set()


async def test_a_negative_keep_alive_never_expires_and_still_makes_room(box):
    await box.use(A, keep_alive=-1)
    await box.use(A)
    assert box.residency.slots["a"].expires_at is None
    await box.use(LARGE)
    assert box.loaded == {"large"}


async def test_a_model_expires_only_while_it_is_idle():
    box = Box(idle_seconds=0.01)
    await box.use(A)
    busy = await box.begin(A)
    await asyncio.sleep(0.03)
    (worker,) = box.workers
    await end(busy)
    await worker.ended.wait()
    assert box.faults == []


async def test_unloading_waits_for_running_requests(box):
    busy = await box.begin(A)
    unloading = asyncio.create_task(box.residency.unload("a"))
    await turns()
    assert (unloading.done(), box.loaded) == (False, {"a"})
    await end(busy)
    assert (unloading.done(), box.loaded) == (True, set())


async def test_a_load_goes_on_when_its_request_leaves(box):
    box.loading.clear()
    await end(await box.begin(A))
    box.loading.set()
    await turns()
    assert box.loaded == {"a"}
    assert box.residency.slots["a"].expires_at


async def test_a_failed_load_fails_its_requests_and_frees_its_room(box):
    broken = model("broken", 90)
    results = await asyncio.gather(
        box.use(broken), box.use(broken), box.use(A), return_exceptions=True
    )
    assert [result and result.code for result in results] == ["load_failed", "load_failed", None]


async def test_a_crashed_worker_is_replaced_for_the_very_next_request(box):
    async with box.lease(A) as first:
        first.crash()
    async with box.lease(A) as second:
        assert not second.ended.is_set()


async def test_a_pinned_model_returns_after_a_crash_but_does_not_crash_in_a_loop(box):
    pinned = replace(A, pinned=True)
    for demand in (pinned, B):
        await box.use(demand)
    for expected in ({"a"}, set()):
        for worker in list(box.workers):
            worker.crash()
        await turns()
        assert box.loaded == expected


async def test_a_pinned_model_that_returned_can_be_unloaded_for_good(box):
    await box.use(replace(A, pinned=True))
    box.workers[0].crash()
    await turns()
    await box.residency.unload("a")
    await turns()
    assert (box.loads, box.loaded) == (["a", "a"], set())


async def test_a_changed_file_is_loaded_once_the_old_ones_requests_have_ended(box):
    busy = await box.begin(A)
    await box.begin(replace(A, version=2))
    assert box.loads == ["a"]
    await end(busy)
    assert box.loads == ["a", "a"]


async def test_closing_ends_a_load_and_those_who_wait(box):
    box.loading.clear()
    requests = [await box.begin(A), await box.begin(LARGE)]
    await box.residency.close()
    results = await asyncio.gather(*requests, return_exceptions=True)
    assert [result.code for result in results] == ["shutting_down"] * 2


@pytest.mark.parametrize("seed", range(10))
async def test_under_endless_load_everyone_is_served_within_the_memory(box, seed):
    chance = random.Random(seed)
    demands = [model(f"m{n}", chance.randint(10, 100)) for n in range(5)]
    served = [0] * 10

    async def client(number):
        while min(served) < 5:
            assert served[number] < 1000, "another client is starving"
            request = asyncio.create_task(
                box.use(demands[number % 5], chance.choice([None, 0, -1]), until=Pause(chance))
            )
            await turns(chance.randint(0, 6))
            if chance.random() < 0.1:
                request.cancel()
            if chance.random() < 0.05 and box.workers:
                chance.choice(box.workers).crash()
            with suppress(asyncio.CancelledError):
                await request
                served[number] += 1

    await asyncio.gather(*map(client, range(10)))
    assert not any(slot.users for slot in box.residency.slots.values())


class Pause:
    def __init__(self, chance):
        self._turns = chance.randint(1, 40)

    def __await__(self):
        return turns(self._turns).__await__()
