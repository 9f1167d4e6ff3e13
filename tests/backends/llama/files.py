"""Small model files, and the list that a service makes of them."""

import gguf
import numpy as np

from tests.engine.convert.checkpoints import WIDTH, converted, write_llama
from tests.support.lmsp import API


def listed(client):
    return {model["id"]: model for model in client.get(f"{API}/models").json()["data"]}


def tiny_gguf(folder):
    return converted(write_llama(folder / "tiny"))


def padded(path, size):
    """Its content, made as long as a test needs. llama.cpp reads nothing past the tensors."""
    return path.read_bytes().ljust(size, b"\0")


def rewritten(source, target, changes, **options):
    """A copy with other metadata. None leaves a key out."""
    reader = gguf.GGUFReader(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, changes.get("general.architecture", "llama"), **options)
    for key, field in reader.fields.items():
        if not (key in changes or key.startswith(("GGUF.", "general.architecture"))):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    _finish(writer)
    return target


def split(source, target):
    rewritten(source, target, {}, split_max_tensors=8)
    return sorted(target.parent.glob(f"{target.stem}-*"))


def projector(path, width=WIDTH):
    """Enough of one to be recognised."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_projection_dim(width)
    writer.add_tensor("mm.0.weight", np.zeros((4, 4), np.float32))
    _finish(writer)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
