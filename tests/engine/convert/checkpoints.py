"""Tiny checkpoints with seeded weights. The recorder and the tests write the same ones."""

import json
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, TOKENS = 64, 96, 2, 4, 2, 448
TEXTS = [
    "The kettle is on, and the attic box is answering.",
    "  two spaces, a\ttab\n\nand 1234567 numbers; it's DONE!",
    "Café naïve Straße 你好 🙂",
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 512,
    "vocab_size": TOKENS,
}
_ORIGINAL = {"original_max_position_embeddings": 64, "factor": 8.0}
# By name: the tokenizer, the type of the weights, the number of shards, and the configuration.
LLAMAS = {
    "sentencepiece-tied": ("sentencepiece", "F32", 1, {"tie_word_embeddings": True}),
    "llama3-rope-sharded-bf16": (
        "byte-pairs",
        "BF16",
        3,
        {
            "rope_theta": 5000,
            "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | _ORIGINAL,
        },
    ),
    "linear-rope-with-biases": (
        "byte-pairs",
        "F16",
        1,
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "attention_bias": True},
    ),
    "yarn": (
        "byte-pairs",
        "F16",
        1,
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 20000} | _ORIGINAL},
    ),
    "mistral-wide-heads": (
        "sentencepiece",
        "BF16",
        2,
        {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    ),
}


def write_llama(folder, variant="sentencepiece-tied", **changes):
    tokenizer, dtype, shards, extra = LLAMAS[variant]
    config = {"model_type": "llama", "num_key_value_heads": KV_HEADS, **_SHAPE, **extra, **changes}
    head = config.get("head_dim", WIDTH // HEADS)
    shapes = {"model.embed_tokens.weight": (TOKENS, WIDTH), "model.norm.weight": (WIDTH,)}
    if not extra.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = TOKENS, WIDTH
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        attention = {"q": HEADS * head, "k": KV_HEADS * head, "v": KV_HEADS * head, "o": WIDTH}
        for part, rows in attention.items():
            name = f"{layer}.self_attn.{part}_proj"
            shapes[f"{name}.weight"] = rows, HEADS * head if part == "o" else WIDTH
            if config.get("attention_bias"):
                shapes[f"{name}.bias"] = (rows,)
        shapes |= {
            f"{layer}.mlp.gate_proj.weight": (HIDDEN, WIDTH),
            f"{layer}.mlp.up_proj.weight": (HIDDEN, WIDTH),
            f"{layer}.mlp.down_proj.weight": (WIDTH, HIDDEN),
            f"{layer}.input_layernorm.weight": (WIDTH,),
            f"{layer}.post_attention_layernorm.weight": (WIDTH,),
        }
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    files = {"config.json": config, "tokenizer_config.json": names}
    return _write(folder, files, tokenizer, shapes, dtype, shards)


def write_bert(folder):
    """Cased, and pooled by its first token: what all-MiniLM-L6-v2 is not."""
    shapes = {
        "embeddings.word_embeddings.weight": (TOKENS, WIDTH),
        "embeddings.position_embeddings.weight": (512, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
    }
    parts = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        for square in ("self.query", "self.key", "self.value", "output.dense"):
            parts[f"{layer}.attention.{square}"] = WIDTH, WIDTH
        parts |= {
            f"{layer}.attention.output.LayerNorm": (WIDTH,),
            f"{layer}.intermediate.dense": (HIDDEN, WIDTH),
            f"{layer}.output.dense": (WIDTH, HIDDEN),
            f"{layer}.output.LayerNorm": (WIDTH,),
        }
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    names = {f"{kind}_token": f"[{kind.upper()}]" for kind in ("cls", "sep", "unk", "pad")}
    files = {
        "config.json": {"model_type": "bert", **_SHAPE},
        "tokenizer_config.json": {**names, "do_lower_case": False},
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": WIDTH,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
    }
    return _write(folder, files, "wordpiece", shapes, "F32", 1)


def converted(folder, architecture="llama", quantization="F16"):
    from appliance.engine.convert.export import convert
    from appliance.engine.convert.messages import Convert

    target = folder.with_name(f"{folder.name}.gguf")
    convert(Convert(str(folder), str(target), "Tiny", architecture, quantization), lambda *_: None)
    return target


def _write(folder, files, tokenizer, shapes, dtype, shards):
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: names[n % shards] for n, name in enumerate(shapes)}
    if shards == 1:
        places = dict.fromkeys(shapes, "model.safetensors")
    else:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    files["tokenizer.json"] = json.loads((HERE / "recorded" / f"{tokenizer}.json").read_bytes())
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    for file in set(places.values()):
        header, data = {}, b""
        for name in (name for name in shapes if places[name] == file):
            raw = _weights(name, shapes[name], dtype)
            span = [len(data), len(data) + len(raw)]
            header[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": span}
            data += raw
        text = json.dumps(header).encode()
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def _weights(name, shape, dtype):
    # The legacy generator is the one whose numbers numpy promises never to change.
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.15, shape)
    values = (values + name.lower().endswith("norm.weight")).astype("<f4")
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if dtype == "F16" else "<f4").tobytes()
