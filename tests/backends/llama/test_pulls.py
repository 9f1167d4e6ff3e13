"""Pulling as a user does, through `lmsp` and HTTP, from a stand-in for the hub."""

import hashlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.backends.llama.files import listed, padded, projector, split, tiny_gguf
from tests.engine.convert.checkpoints import write_bert, write_llama
from tests.support.hub import Hub
from tests.support.lmsp import API, ended, follow, problem, respond
from tests.support.needs import require
from tests.support.service import Service, wait_until

pytestmark = pytest.mark.slow

MEGABYTE = 2**20


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return padded(tiny_gguf(tmp_path_factory.mktemp("gguf")), 3 * MEGABYTE)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pulls")
    (folder / "token").write_text("")
    with Hub() as hub, serving(folder, hub, f'hub.token_file = "{folder}/token"') as service:
        yield hub, service, service.device(admin=True)


@pytest.fixture
def hub(shared):
    hub = shared[0]
    yield hub
    hub.reset()


@pytest.fixture
def service(shared):
    return shared[1]


@pytest.fixture
def admin(shared):
    return shared[2]


def serving(folder, hub, config=""):
    return Service(folder, config=f'hub.url = "{hub.url}/"\n{config}')


def start_pull(admin, name):
    reply = admin.post(f"{API}/tasks", json={"kind": "pull", "request": {"model": name}})
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def pull(admin, name):
    task = ended(admin, start_pull(admin, name))
    assert task["status"] == "completed", task
    return task["result"]


def refusal(admin, name):
    error = ended(admin, start_pull(admin, name))["error"]
    return f"{error['code']}: {error['detail']}"


def wait_for_a_partial_file(service):
    def enough():
        return any(p.stat().st_size >= MEGABYTE for p in service.models_dir.glob(".*/*/parts/*"))

    wait_until(enough, "the download to begin")


def test_a_model_is_pulled_used_and_deleted_from_the_command_line(hub, service, admin, content):
    hub.add("Maker/Tiny-GGUF", {"Tiny-Q4_K_M.gguf": content, "Tiny-Q8_0.gguf": b"other"})
    assert "tiny-gguf:q4_k_m" in service.lmsp("pull", "hf.co/Maker/Tiny-GGUF").stdout
    assert hub.downloads == [("Tiny-Q4_K_M.gguf", 0)]
    model = listed(admin)["tiny-gguf:q4_k_m"]
    assert model["digest"] == hashlib.sha256(content).hexdigest()
    for name in ("hf.co/Maker/Tiny-GGUF", "maker/tiny-gguf:Q4_K_M", "tiny-gguf", "tiny"):
        assert respond(admin, "Hello", name, max_output_tokens=1)["model"] == model["id"]
    service.lmsp("unload", "tiny-gguf")
    assert "available" in service.lmsp("models").stdout
    assert "loaded on CPU" in service.lmsp("load", "tiny-gguf").stdout
    service.lmsp("rm", "tiny-gguf")
    assert model["id"] not in listed(admin)
    assert not list(service.models_dir.rglob("*iny*"))


def test_a_short_name_becomes_an_alias_and_a_second_pull_fetches_nothing(hub, admin, content):
    hub.add("bartowski/Llama-3.2-3B-Instruct-GGUF", {"L-Q4_K_M.gguf": content})
    first = pull(admin, "llama3.2:latest")
    second = pull(admin, f"{hub.url}/bartowski/Llama-3.2-3B-Instruct-GGUF/blob/main/L-Q4_K_M.gguf")
    assert first["id"] == second["id"] == admin.get(f"{API}/models/llama3.2").json()["id"]
    assert len(hub.downloads) == 1


def test_a_changed_file_on_the_hub_replaces_the_loaded_one(hub, admin, content):
    hub.add("o/changing", {"m-Q4_K_M.gguf": content})
    admin.post(f"{API}/models/{pull(admin, 'o/changing')['id']}/load").raise_for_status()
    hub.add("o/changing", {"m-Q4_K_M.gguf": content + bytes(32)})
    model = pull(admin, "o/changing")
    assert (model["size"], model["state"]) == (len(content) + 32, "available")


def test_pulling_again_mends_a_damaged_model(hub, service, admin, content):
    hub.add("o/mended", {"mended-Q4_K_M.gguf": content})
    pull(admin, "o/mended")
    with next(service.models_dir.rglob("mended-*.gguf")).open("r+b") as file:
        file.seek(100_000)
        file.write(b"rot")
    assert pull(admin, "o/mended")["digest"] == hashlib.sha256(content).hexdigest()


def test_one_name_from_two_owners_is_two_models(hub, admin, content):
    for owner in ("first", "second"):
        hub.add(f"{owner}/Twin", {"t-Q4_K_M.gguf": content})
    ids = [pull(admin, f"{owner}/Twin")["id"] for owner in ("first", "second")]
    assert ids == ["twin:q4_k_m", "second/twin:q4_k_m"]


def test_a_split_model_and_its_projector_arrive_as_one(hub, admin, tmp_path):
    parts = split(tiny_gguf(tmp_path), tmp_path / "parts" / "Q6_K" / "S-Q6_K.gguf")
    hub.add("o/split", tmp_path / "parts")
    assert pull(admin, "o/split:Q6_K")["size"] == sum(part.stat().st_size for part in parts)
    assert respond(admin, "Hello", "split", max_output_tokens=1)["status"] == "completed"
    projector(tmp_path / "parts" / "mmproj-F16.gguf", width=768)
    hub.add("o/split", tmp_path / "parts")
    assert pull(admin, "o/split:Q6_K")["capabilities"]["vision"]
    assert not [model for model in listed(admin) if "mmproj" in model]


def test_safetensors_are_converted_and_their_source_is_not_kept(hub, service, admin, tmp_path):
    hub.add("o/Chat", write_llama(tmp_path / "llama", "llama3-rope-sharded-bf16"))
    hub.add("o/Vectors", write_bert(tmp_path / "bert"))
    events = [event for _, event in follow(admin, start_pull(admin, "o/Chat"))]
    stages = list(dict.fromkeys(event.get("stage") for event in events))
    assert stages == ["resolving", "downloading", "verifying", "converting", None]
    assert (events[-1]["model"]["id"], events[-1]["model"]["quantization"]) == ("chat:q8_0", "Q8_0")
    assert pull(admin, "o/Vectors")["id"] == "vectors:f16"
    reply = admin.post("/v1/embeddings", json={"model": "o/Vectors", "input": "Hello"})
    assert len(reply.json()["data"][0]["embedding"]) == 64
    assert not list(service.models_dir.rglob("*.safetensors"))


def test_what_cannot_be_converted_says_why_and_leaves_nothing(hub, service, admin, tmp_path):
    hub.add("o/qwen", write_llama(tmp_path / "qwen", model_type="qwen3"))
    assert "OWNER/qwen-GGUF" in refusal(admin, "o/qwen")
    assert hub.downloads == [("config.json", 0)]
    (write_llama(tmp_path / "bad") / "model.safetensors").write_bytes(b"\xff" * 100)
    hub.add("o/bad", tmp_path / "bad")
    assert "wrong with its model.safetensors" in refusal(admin, "o/bad")
    assert not list(service.models_dir.rglob("*.safetensors"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_is_taken_up_again(hub, admin, content, ranges):
    hub.add(f"o/break{ranges}", {"m.gguf": content})
    hub.break_after, hub.honours_ranges = MEGABYTE, ranges
    assert pull(admin, f"o/break{ranges}")["size"] == len(content)
    assert hub.downloads == [("m.gguf", 0), ("m.gguf", MEGABYTE * ranges)]


def test_a_cancelled_pull_shows_nothing_and_a_second_takes_over(hub, service, admin, content):
    hub.add("o/shared", {"m.gguf": content})
    hub.hold_after = MEGABYTE + MEGABYTE // 2
    first = start_pull(admin, "o/shared")
    wait_for_a_partial_file(service)
    second = start_pull(admin, "hf.co/o/shared")
    assert follow(admin, second, most=2)[1][1]["stage"] == "downloading"
    assert (len(hub.downloads), "shared:m" in listed(admin)) == (1, False)
    admin.post(f"{API}/tasks/{first}/cancel").raise_for_status()
    wait_until(lambda: len(hub.downloads) == 2, "the second pull to take over")
    hub.release()
    assert ended(admin, second)["result"]["id"] == "shared:m"
    assert hub.downloads[1][1] >= MEGABYTE


def test_two_pulls_at_once_download_once(hub, admin, content):
    hub.add("o/both", {"m.gguf": content})
    with ThreadPoolExecutor() as pool:
        ids = [model["id"] for model in pool.map(pull, [admin] * 2, ["o/both", "o/both:m"])]
    assert (ids, len(hub.downloads)) == (["both:m"] * 2, 1)


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda content: content[:-1] + b"!", "does not match the digest"),
        (lambda content: content * 2, "more of m.gguf than there is"),
    ],
)
def test_a_file_that_is_not_the_hubs_never_appears(hub, admin, content, tamper, cause):
    hub.add("o/tampered", {"m.gguf": content})
    hub.tamper = tamper
    assert cause in refusal(admin, "o/tampered")
    assert "tampered:m" not in listed(admin)


def test_a_gated_model_needs_a_token_which_only_the_hub_sees(hub, service, admin, content):
    hub.add("o/gated", {"m.gguf": content})
    hub.tokens["o/gated"] = "hf_secret"
    assert refusal(admin, "o/gated").startswith("hub_denied: o/gated is gated")
    (service.folder / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    pull(admin, "o/gated")
    assert (hub.tokens_at_storage, "hf_secret" in service.log) == ([], False)


def test_a_wrong_name_says_what_to_do(hub, service, admin, content):
    hub.add("o/there", {"m-Q8_0.gguf": content, "m-Q2_K.gguf": content})
    assert "Check the spelling" in refusal(admin, "o/absent")
    assert "no such branch" in refusal(admin, "hf.co/o/there/tree/other")
    assert "Q2_K, Q8_0" in service.lmsp("pull", "o/there:Q5_K_M", check=False).stderr
    with Hub() as other:
        request = {"kind": "pull", "request": {"model": f"{other.url}/o/there"}}
        reply = admin.post(f"{API}/tasks", json=request)
    assert "only from the configured hub" in problem(reply, 400, "invalid_model_name")


def test_a_pull_survives_a_kill_and_what_is_there_needs_no_hub(tmp_path, content):
    config = 'pull = ["hf.co/o/boot"]\npreload = ["boot"]'
    with Hub() as hub:
        hub.add("o/boot", {"m.gguf": content})
        hub.hold_after = MEGABYTE + MEGABYTE // 2
        service = serving(tmp_path, hub, config).start()
        wait_for_a_partial_file(service)
        children = psutil.Process(service.process.pid).children()
        service.kill()
        wait_until(lambda: not any(map(is_alive, children)), "the download to end with the service")
        hub.release()
        with service:
            wait_until(lambda: " loaded " in service.log, "the model to load")
        assert [start >= MEGABYTE for _, start in hub.downloads] == [False, True]
    with service:
        wait_until(lambda: service.log.count(" loaded ") == 2, "the model to load again")
        assert "cannot pull" not in service.log
        assert "Cannot reach the hub" in refusal(service.owner(), "o/other")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_free_space_is_checked_before_anything_is_fetched(tmp_path, hub, content):
    unshare = ("unshare", "--map-root-user", "--mount")
    possible = shutil.which("unshare") and not subprocess.run((*unshare, "true")).returncode
    require(possible, "a mount namespace, for a small volume")
    hub.add("o/roomy", {"m.gguf": content})
    small = f'mount -t tmpfs -o size=2m none {tmp_path}/models && exec "$@"'
    config = f'hub.url = "{hub.url}"'
    with Service(tmp_path, config=config, prefix=(*unshare, "sh", "-c", small, "sh")) as service:
        assert "disk_full: Pulling o/roomy needs 0.27 GB" in refusal(service.owner(), "o/roomy")
    assert hub.downloads == []
