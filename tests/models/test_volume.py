import os

from appliance.models.volume import scan


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"GGUF")


def by_id(volume, *read_only):
    return {found.id: found for found in scan(volume, read_only)}


def test_an_id_is_the_stem_in_lower_case_at_any_depth(tmp_path):
    touch(tmp_path, "Big.Model-Q4.GGUF", "a/b/deep.gguf", "notes.txt", "next.gguf.part")
    touch(tmp_path, "._Big.gguf", ".unfinished/x/y.gguf")
    assert set(by_id(tmp_path)) == {"big.model-q4", "deep"}


def test_a_split_model_is_one_entry_that_names_missing_parts(tmp_path):
    touch(tmp_path, "m-00001-of-00003.gguf", "m-00003-of-00003.gguf")
    assert "3 files, and 2 of them" in by_id(tmp_path)["m"].fault
    touch(tmp_path, "m-00002-of-00003.gguf")
    (found,) = by_id(tmp_path).values()
    assert (found.fault, [file.path.name[6] for file in found.files]) == (None, ["1", "2", "3"])


def test_files_of_one_name_get_ids_of_their_own(tmp_path):
    touch(tmp_path, "own/m.gguf", "own/M.gguf", "own/m.GGUF", "more/m.gguf")
    found = by_id(tmp_path / "own", tmp_path / "more", tmp_path / "own/../missing")
    assert {model: entry.read_only for model, entry in found.items()} == {
        "m": False,
        "own/m": False,
        "own/m-2": False,
        "more/m": True,
    }


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "volume/own.gguf", "disk/far.gguf")
    (tmp_path / "volume/disk").symlink_to(tmp_path / "disk")
    (tmp_path / "volume/circle").symlink_to(tmp_path / "volume")
    found = by_id(tmp_path / "volume")
    assert {model: entry.read_only for model, entry in found.items()} == {"own": False, "far": True}


def test_what_is_no_gguf_file_is_listed_with_its_fault_and_never_opened(tmp_path):
    touch(tmp_path, "model.safetensors", "line\nbreak.gguf", os.fsdecode(b"caf\xe9.gguf"))
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "gone.gguf").symlink_to(tmp_path / "nowhere")
    faults = {model: found.fault for model, found in by_id(tmp_path).items()}
    assert "not a GGUF file" in faults.pop("model.safetensors")
    assert "not a regular file" in faults.pop("pipe")
    assert "No such file" in faults.pop("gone")
    assert {model for model, fault in faults.items() if "Rename it" in fault} == {
        "line_break",
        "caf_",
    }
