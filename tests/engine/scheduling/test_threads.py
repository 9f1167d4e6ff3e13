"""Steps give up threads while other programs hold the cores, and take them back afterwards."""

from appliance.engine.scheduling.threads import Threads


def counts(threads, start, seconds, free_cores, rested=False):
    """Runs steps of 0.1 core-seconds, which take ten times as long with too many threads."""
    now, seen = start, []
    while now < start + seconds:
        count = threads.count(now)
        took = 0.1 / count * (10 if count > free_cores + 0.2 else 1)
        now += took
        threads.note(now, took, min(count, free_cores) * took, rested)
        seen.append(count)
    return seen


def test_a_little_other_work_costs_no_thread():
    assert set(counts(Threads(2), 0, 100, free_cores=1.85)) == {2}


def test_threads_follow_the_cores_that_are_free():
    threads = Threads(8)
    crowded = counts(threads, 0, 300, free_cores=5.5)
    assert crowded.count(5) > 0.95 * len(crowded)
    assert counts(threads, 300, 70, free_cores=8)[-1] == 8


def test_short_steps_that_begin_with_their_helpers_asleep_cost_no_thread():
    threads, alone, together = Threads(8), 0.002, 0.001
    for now in range(1000):
        threads.note(now, alone + together, alone + 8 * together, rested=True)
        assert threads.count(now) == 8
    assert 5 in counts(threads, 1000, 10, free_cores=5.5, rested=True)


def test_one_thread_is_always_left():
    assert min(counts(Threads(2), 0, 100, free_cores=0.2)) == 1
