"""BERT as an embedding model, pooled as its sentence-transformers modules say."""

from typing import Any

from gguf import MODEL_ARCH, GGUFWriter, PoolingType
from msgspec import Struct

from appliance.engine.convert.checkpoint import Checkpoint, Unconvertible, Weights
from appliance.engine.convert.transformer import Transformer, add_shape, named_weights

_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
# Heads for pre-training, and a table of the numbers 0 to 511.
_UNUSED = ("pooler.", "cls.", "embeddings.position_ids")


class _Config(Transformer):
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    type_vocab_size: int = 2


class _Module(Struct):
    type: str
    path: str


def add_bert(writer: GGUFWriter, checkpoint: Checkpoint) -> dict[str, Weights]:
    config = checkpoint.read("config.json", _Config)
    if config.position_embedding_type != "absolute" or not config.hidden_act.startswith("gelu"):
        raise Unconvertible("it differs from BERT in its positions or its activation")
    add_shape(writer, config, config.max_position_embeddings)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_pooling_type(_pooling(checkpoint))
    tensors = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in checkpoint.tensors().items()
    }
    if "classifier.weight" in tensors:
        raise Unconvertible("it is a classifier or a reranker, not an embedding model")
    used = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    return named_weights(used, MODEL_ARCH.BERT, config)


def _pooling(checkpoint: Checkpoint) -> PoolingType:
    pooling = PoolingType.MEAN  # What sentence-transformers does with a plain BERT.
    modules = (
        checkpoint.read("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    )
    for module in modules:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            pooling = _mode(checkpoint.read(f"{module.path}/config.json", dict[str, Any]))
        elif kind not in {"Transformer", "Normalize"}:
            raise Unconvertible(f"it has a {kind} module, which llama.cpp's BERT lacks")
    return pooling


def _mode(settings: dict[str, Any]) -> PoolingType:
    """Newer files name the mode; older ones have a flag for each."""
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, on in settings.items() if on and prefix in key]
    mode = str(settings.get("pooling_mode") or " and ".join(flags))
    if mode not in _POOLING:
        raise Unconvertible(f"it pools by {mode}, which llama.cpp cannot")
    return _POOLING[mode]
