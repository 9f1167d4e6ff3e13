import pytest

from appliance.backends.llama.memory import free_in_cgroups

V2_STAT = "anon 200\nactive_file 30\ninactive_file 70\n"
V1_STAT = "active_file 1\ntotal_active_file 30\ntotal_inactive_file 70\n"


def v2(folder, limit, high="max"):
    files = {"max": f"{limit}\n", "high": f"{high}\n", "current": "300\n", "stat": V2_STAT}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def v1(folder, limit):
    files = {"limit_in_bytes": f"{limit}\n", "usage_in_bytes": "300\n", "stat": V1_STAT}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/\n", v2(".", 1000), [800]),
        ("0::/\n", v2(".", 1000, high=700), [500]),
        ("0::/slice/unit\n", v2("slice", 900) | v2("slice/unit", "max"), [700]),
        ("0::/slice/unit\n", v2("slice/unit", "max"), []),
        ("5:cpu:/other\n4:memory:/box\n0::/\n", v1("memory/box", 1000), [800]),
        ("4:memory:/libpod/abc\n", v1("memory", 600), [400]),
    ],
    ids=["v2", "v2 high", "v2 parent", "no limit", "v1", "v1 in a container"],
)
def test_a_cgroups_limit_counts_and_its_page_cache_does_not(tmp_path, membership, files, free):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(free_in_cgroups(tmp_path)) == free
