import time

import pytest

from appliance.engine.messages import Saved
from tests.backends.llama.workers import disk_cache


def store(
    cache, key, owner="phone", model="model", chunks=(b"first secret", b"second secret"), hours=0
):
    entry = Saved(key, owner, sum(map(len, chunks)), b"secret tokens")
    draft = cache.create(model, entry)
    for chunk in chunks:
        draft.append(chunk)
    draft.publish(time.time() - hours * 3600)
    return entry


def files(folder):
    return sorted((folder / "cache").glob("*/*"))


def test_a_conversation_is_read_back_only_with_its_model_and_its_key(tmp_path):
    cache = disk_cache(tmp_path)
    entry = store(cache, "../../one", owner="../phone")
    assert cache.entries("model") == [entry]
    assert list(cache.read("model", entry)) == [b"first secret", b"second secret"]
    (path,) = files(tmp_path)
    assert b"secret" not in path.read_bytes()
    assert cache.entries("other model") == []
    assert disk_cache(tmp_path, key=b"k" * 32).entries("model") == []


@pytest.mark.parametrize("cut", [False, True])
def test_damage_anywhere_in_a_file_only_loses_that_file(tmp_path, cut):
    cache = disk_cache(tmp_path)
    entry = store(cache, "one")
    (path,) = files(tmp_path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        flipped = bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]
        path.write_bytes(whole[:at] + (b"" if cut else flipped))
        assert cache.entries("model") in ([], [entry])
        chunks = list(cache.read("model", entry))
        assert chunks == [b"first secret", b"second secret"][: len(chunks)]


def test_a_file_moved_to_another_device_does_not_open(tmp_path):
    cache = disk_cache(tmp_path)
    mine = store(cache, "one")
    (my_path,) = files(tmp_path)
    store(cache, "one", owner="laptop")
    (their_path,) = set(files(tmp_path)) - {my_path}
    their_path.replace(my_path)
    assert list(cache.read("model", mine)) == []


def test_the_oldest_go_when_the_cache_is_full_or_they_are_too_old(tmp_path):
    cache = disk_cache(tmp_path, disk_cache=3500, disk_cache_days=1)
    for hours in (5, 4, 3, 2):
        store(cache, str(hours), chunks=[bytes(1000)], hours=hours)
    assert [entry.key for entry in cache.entries("model")] == ["4", "3", "2"]
    with pytest.raises(OSError, match="larger"):
        store(cache, "huge", chunks=[bytes(4000)])
    disk_cache(tmp_path, disk_cache_days=2.5 / 24).trim()
    assert [entry.key for entry in cache.entries("model")] == ["2"]


def test_forgetting_erases_a_devices_files_for_every_model_and_those_being_written(tmp_path):
    cache = disk_cache(tmp_path)
    store(cache, "one")
    store(cache, "two", model="other model")
    kept = store(cache, "three", owner="laptop")
    draft = cache.create("model", Saved("four", "phone", 0, b""))
    cache.forget("phone")
    with pytest.raises(FileNotFoundError):
        draft.publish(time.time())
    assert len(files(tmp_path)) == 1
    assert cache.entries("model") == [kept]
