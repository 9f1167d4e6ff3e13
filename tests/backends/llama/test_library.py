"""The volume as a user meets it: files come, change and go while the service runs."""

import asyncio
import hashlib
import os
import shutil
import sys
import threading

import pytest

from appliance.backends.llama import LlamaBackend, checks, inspector, library
from appliance.backends.llama.process import crashed, find_devices
from appliance.config import Settings
from appliance.models.volume import File
from appliance.protocol.errors import Problem
from tests.backends.llama.files import listed, projector, rewritten, split, tiny_gguf
from tests.support.lmsp import API, problem, respond
from tests.support.service import Service, wait_until

THINKING = (
    "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<think>"
    "{% if not enable_thinking %}</think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "extra").mkdir()
    config = f"""
        extra_model_dirs = ["{folder}/extra"]
        models.retold.template_file = "{folder}/template.jinja"
    """
    with Service(folder, config=config) as service:
        yield service


@pytest.fixture(scope="module")
def admin(service):
    return service.device(admin=True)


def seen(client, model, **wanted):
    def found():
        entry = listed(client).get(model)
        return entry and wanted.items() <= entry.items() and entry

    return wait_until(found, f"{model} to be listed with {wanted}")


def abilities(model):
    return {name for name, able in model["capabilities"].items() if able}


@pytest.mark.slow
def test_a_dropped_file_answers_at_once_and_goes_with_its_worker(service, admin, tiny):
    path = shutil.copy(tiny, service.models_dir / "Dropped.GGUF")
    assert respond(admin, "Hello", "dropped", max_output_tokens=1)["status"] == "completed"
    model = seen(admin, "dropped", state="loaded", context_length=512, quantization="F16")
    assert model["digest"] == hashlib.sha256(tiny.read_bytes()).hexdigest()
    assert abilities(model) == {"completion", "chat", "tools", "structured_output"}
    path.unlink()
    reply = admin.post(f"{API}/responses", json={"model": "dropped", "input": "Hello"})
    problem(reply, 404, "model_not_found")
    wait_until(lambda: "unloaded model=dropped" in service.log, "its worker to end")


@pytest.mark.slow
def test_a_replaced_file_serves_the_very_next_request(service, admin, tiny):
    path = shutil.copy(tiny, service.models_dir / "replaced.gguf")
    before = respond(admin, "Hello", "replaced", max_output_tokens=1)["usage"]["input_tokens"]
    template = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    rewritten(tiny, service.folder / "new.gguf", template).rename(path)
    assert (
        respond(admin, "Hello", "replaced", max_output_tokens=1)["usage"]["input_tokens"] < before
    )


@pytest.mark.slow
def test_bad_files_are_listed_with_their_faults_and_harm_no_other(service, admin, tiny):
    volume, content = service.models_dir, tiny.read_bytes()
    (volume / "half.gguf").write_bytes(content[: len(content) // 2])
    (volume / "empty.gguf").touch()
    (volume / "page.gguf").write_text("<html>Sign in</html>")
    rewritten(tiny, volume / "future.gguf", {"general.architecture": "llama99"})
    rewritten(tiny, volume / "lora.gguf", {"general.type": "adapter"})
    rewritten(tiny, volume / "ranker.gguf", {"llama.pooling_type": 4})
    # llama.cpp aborts the process on a vocabulary that holds a token twice.
    (volume / "fatal.gguf").write_bytes(content.replace(b"<0x01>", b"<0x00>"))
    split(tiny, service.folder / "parts" / "p.gguf")[0].rename(volume / "part.gguf")
    shutil.copy(tiny, volume / "sound.gguf")
    os.utime(volume / "sound.gguf", (0, 0))  # The oldest is inspected last.
    for model, fault in {
        "half": f"it has {len(content) // 2:,} of",
        "empty": "incomplete",
        "page": "a web page",
        "future": "llama99",
        "lora": "'adapter'",
        "ranker": "reranker",
        "fatal": "could not be inspected",
        "part": "split into 3 files",
    }.items():
        assert fault in seen(admin, model, state="faulty")["fault"]
    seen(admin, "sound", state="available")
    assert "incomplete" in problem(admin.post(f"{API}/models/half/load"), 409, "model_faulty")
    (volume / "half.gguf").write_bytes(content)
    seen(admin, "half", state="available")
    service.lmsp("rm", "page")
    assert not (volume / "page.gguf").exists()


@pytest.mark.slow
def test_capabilities_follow_the_template_that_is_in_force(service, admin, tiny):
    rewritten(tiny, service.models_dir / "base.gguf", {"tokenizer.chat_template": None})
    assert abilities(seen(admin, "base")) == {"completion", "structured_output"}
    shutil.copy(service.models_dir / "base.gguf", service.models_dir / "retold.gguf")
    assert "template_file" in seen(admin, "retold", state="faulty")["fault"]
    (service.folder / "template.jinja").write_text(THINKING, encoding="utf-8-sig")
    assert abilities(seen(admin, "retold", state="available")) >= {"chat", "reasoning"}
    assert respond(admin, "Hello", "retold", max_output_tokens=1)["status"] == "completed"


@pytest.mark.slow
def test_a_projector_is_found_and_goes_with_the_last_model_that_uses_it(service, admin, tiny):
    folder = service.models_dir / "eyes"
    projector(folder / "mmproj-F16.gguf")
    assert "projector" in seen(admin, "mmproj-f16")["fault"]
    for name in ("eyes-q4_0", "eyes-q8_0"):
        shutil.copy(tiny, folder / f"{name}.gguf")
        assert "vision" in abilities(seen(admin, name))
    admin.delete(f"{API}/models/eyes-q4_0").raise_for_status()
    assert "vision" in abilities(listed(admin)["eyes-q8_0"])
    admin.delete(f"{API}/models/eyes-q8_0").raise_for_status()
    assert list(folder.iterdir()) == []


@pytest.mark.slow
def test_an_extra_folder_is_served_and_never_written(service, admin, tiny):
    path = shutil.copy(tiny, service.folder / "extra" / "borrowed.gguf")
    seen(admin, "borrowed", state="available")
    problem(admin.delete(f"{API}/models/borrowed"), 409, "model_read_only")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
async def test_models_are_read_once_and_not_again_after_a_restart(tmp_path, tiny, monkeypatch):
    settings = Settings(state_dir=tmp_path, models_dir=tmp_path / "models")
    settings.models_dir.mkdir()
    for number in range(11):
        shutil.copy(tiny, settings.models_dir / f"m{number}.gguf")
    os.truncate(shutil.copy(tiny, settings.models_dir / "large.gguf"), 300 * 2**20)

    async def digests():
        backend = LlamaBackend(settings, vault=None)
        await backend.start()
        while len(found := [model.digest for model in backend.models() if model.digest]) < 12:
            await backend.refresh()
        while not all(digest in (tmp_path / "inspections.json").read_text() for digest in found):
            await backend.refresh()
        await backend.close()
        return found

    first, workers, one_shot = await digests(), [], inspector.one_shot
    monkeypatch.setattr(
        inspector, "one_shot", lambda *call: workers.append(call) or one_shot(*call)
    )
    assert (await digests(), workers) == (first, [])


async def test_without_the_engine_the_backend_starts_and_says_what_to_install(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    (tmp_path / "waiting.gguf").touch()
    backend = LlamaBackend(Settings(state_dir=tmp_path, models_dir=tmp_path), vault=None)
    await backend.start()
    await backend.refresh()
    assert (backend.models(), backend.explain_missing("other")) == ([], None)
    assert backend.explain_missing("Waiting").code == "engine_missing"
    with pytest.raises(Problem, match=r"\.\[engine\]"):
        await anext(backend.pull("o/r"))
    await backend.close()


async def test_a_hung_mount_holds_one_thread_and_no_request(tmp_path, monkeypatch):
    (tmp_path / "far.bin").touch()
    models = library.Library(Settings(state_dir=tmp_path, models_dir=tmp_path), lambda: None)
    watching = asyncio.create_task(models.run(inspect=False))
    await models.look()
    watching.cancel()
    mounted, stuck, at = threading.Event(), [], File.at

    def hanging(path):
        stuck.append(path)
        mounted.wait(5)
        return at(path)

    monkeypatch.setattr(File, "at", hanging)
    monkeypatch.setattr(checks, "_CHECK_SECONDS", 0.05)
    entries = [await models.current("far.bin") for _ in range(3)]
    mounted.set()
    assert entries == [models.entries["far.bin"]] * 3
    assert len(stuck) <= 1


async def test_a_hung_extra_folder_holds_up_no_other_and_no_change(tmp_path, monkeypatch):
    volume, far = tmp_path / "volume", tmp_path / "far"
    volume.mkdir()
    far.mkdir()
    (far / "old-00001-of-00002.gguf").touch()  # Incomplete, so listed without an inspection.
    settings = Settings(state_dir=tmp_path, models_dir=volume, extra_model_dirs=[far])
    changed = asyncio.Event()
    models = library.Library(settings, changed.set)
    watching = asyncio.create_task(models.run(inspect=False))
    await models.look()
    mounted, stuck, walk = threading.Event(), [], library.walk

    def hanging(root, read_only):
        if root == far:
            stuck.append(threading.current_thread())
            mounted.wait(60)
        return walk(root, read_only)

    monkeypatch.setattr(library, "walk", hanging)
    monkeypatch.setattr(checks, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(library, "_POLL_SECONDS", 3600)
    (far / "new-00001-of-00002.gguf").touch()
    for name in ("first.bin", "second.bin"):
        await models.change((volume / name).touch)
        await models.look()
    assert set(models.entries) == {"old", "first.bin", "second.bin"}
    assert [thread.daemon for thread in stuck] == [True]  # So it cannot hold up the exit.
    changed.clear()
    mounted.set()
    await changed.wait()
    watching.cancel()
    assert "new" in models.entries


async def test_a_folder_that_cannot_be_read_is_named_in_the_log_once(tmp_path, caplog):
    models = library.Library(Settings(state_dir=tmp_path, models_dir=tmp_path / "no"), lambda: None)
    watching = asyncio.create_task(models.run(inspect=False))
    await models.look()
    await models.look()
    watching.cancel()
    assert caplog.text.count(f"{tmp_path}/no is missing") == 1


@pytest.mark.slow
async def test_the_devices_are_found_though_the_first_look_crashes(tmp_path, monkeypatch):
    crashes = [crashed("it was killed")]

    async def find(device):
        if crashes:
            raise crashes.pop()
        return await find_devices(device)

    monkeypatch.setattr("appliance.backends.llama.backend.find_devices", find)
    backend = LlamaBackend(Settings(state_dir=tmp_path, models_dir=tmp_path), vault=None)
    await backend.start()
    with pytest.raises(Problem, match="removed"):
        await backend.load("absent")  # It waits for the devices.
    assert "device" in backend.status()
    await backend.close()


@pytest.mark.parametrize("upstreams", [[], [{"name": "o", "kind": "ollama", "url": "http://o"}]])
async def test_a_missing_engine_is_a_warning_only_without_upstreams(
    tmp_path, monkeypatch, caplog, upstreams
):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    settings = Settings(state_dir=tmp_path, models_dir=tmp_path, upstreams=upstreams)
    backend = LlamaBackend(settings, vault=None)
    await backend.start()
    await backend.close()
    assert ("not installed" in caplog.text) == (not upstreams)


async def test_a_folder_that_wakes_slowly_makes_no_model_count_as_missing(tmp_path, monkeypatch):
    (far := tmp_path / "far").mkdir()
    (far / "nas-00001-of-00002.gguf").touch()
    awake, walk = threading.Event(), library.walk
    monkeypatch.setattr(checks, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(
        library, "walk", lambda root, *rest: (root != far or awake.wait(30)) and walk(root, *rest)
    )
    settings = Settings(state_dir=tmp_path, models_dir=tmp_path / "near", extra_model_dirs=[far])
    backend = LlamaBackend(settings, vault=None)
    await backend.start()
    try:
        await backend.refresh()
        assert backend.explain_missing("nas").retry_after == 0
        awake.set()
        while backend.explain_missing("nas"):
            await backend.refresh()
        assert [model.id for model in backend.models()] == ["nas"]
    finally:
        await backend.close()
