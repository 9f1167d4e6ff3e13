"""What a model is and can do, from its header, its vocabulary and its chat template."""

from collections.abc import Iterator
from math import prod
from mmap import ACCESS_READ, mmap
from pathlib import Path

from gguf import LlamaFileType, PoolingType
from msgspec.structs import replace

from appliance.engine.inspect.header import Faulty, Header, read_header
from appliance.engine.inspect.messages import Facts, Subject
from appliance.engine.native.model import Model
from appliance.engine.output.families import reasons
from appliance.engine.prompt import Prompter
from appliance.protocol.errors import Problem

_QUANTIZATIONS = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
_POOLED = {PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST}
_STEP_TOKENS = 512
_FLOAT = 4


def facts_of(subject: Subject) -> Facts:
    paths = [Path(file) for file in subject.files]
    try:
        header, *parts = map(_header, paths)
        for part in parts:
            header.shapes.update(part.shapes)
        if header.text("general.architecture") == "clip":
            return _projector(header)
        _check_is_model(header, len(paths))
        facts = _described(header)
        capabilities = frozenset(_capabilities(header, paths, subject.template))
        return replace(facts, capabilities=capabilities)
    except Faulty as fault:
        return Facts(fault=str(fault))
    except Problem as problem:
        return Facts(fault=problem.detail)


def _header(path: Path) -> Header:
    with path.open("rb") as file:
        if not file.peek(1):
            return read_header(b"")
        with mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return read_header(data)


def _projector(header: Header) -> Facts:
    sees = header.number("clip.has_vision_encoder")
    return Facts(
        projector=True,
        width=header.number("clip.vision.projection_dim"),
        capabilities=frozenset(["vision"] if sees else []),
    )


def _check_is_model(header: Header, files: int) -> None:
    kind = header.text("general.type") or "model"
    if kind != "model":
        raise Faulty(f"It is not a model but a file of the type {kind[:40]!r}.")
    if not header.shapes:
        raise Faulty("It holds no weights.")
    if (parts := header.number("split.count") or 1) != files:
        raise Faulty(
            f"It is split into {parts} files. They must lie side by side, with names like "
            f"NAME-00001-of-{parts:05}.gguf."
        )


def _capabilities(header: Header, paths: list[Path], template: str | None) -> Iterator[str]:
    # This also proves that llama.cpp knows the architecture and the tokenizer.
    with Model(paths, vocab_only=True) as model:
        if _embeds(header):
            yield "embeddings"
            return
        yield from ("completion", "structured_output")
        if model.vocabulary.infill:
            yield "infill"
        template = template or header.text("tokenizer.chat_template")
        if Prompter(model.vocabulary, template).chat_fault is None:
            yield from ("chat", "tools")
            if reasons(template):
                yield "reasoning"


def _embeds(header: Header) -> bool:
    architecture = header.text("general.architecture")
    pooling = header.number(f"{architecture}.pooling_type")
    if pooling in _POOLED:
        return True
    if pooling == PoolingType.RANK or "cls.output.weight" in header.shapes:
        raise Faulty("It is a reranker or a classifier, and the appliance serves neither.")
    if header.metadata.get(f"{architecture}.attention.causal") is False:
        raise Faulty("It neither continues a text nor says how to pool one into a vector.")
    if any(name.startswith("enc.") for name in header.shapes):
        raise Faulty("It is an encoder-decoder model, which the appliance does not serve.")
    return False


def _described(header: Header) -> Facts:
    architecture = header.text("general.architecture") or ""
    width = header.number(f"{architecture}.embedding_length")
    activations = _FLOAT * (8 * width + 3 * header.number(f"{architecture}.feed_forward_length"))
    logits = _FLOAT * max(header.shapes.get("token_embd.weight", ()), default=0)
    embeds = _embeds(header)
    encoder = header.metadata.get(f"{architecture}.attention.causal") is False
    file_type = header.numbers("general.file_type")
    return Facts(
        architecture=architecture[:100],
        name=(header.text("general.name") or "")[:200] or None,
        parameters=min(sum(map(prod, header.shapes.values())), 2**53),
        quantization=_QUANTIZATIONS.get(file_type[0]) if file_type else None,
        context=header.number(f"{architecture}.context_length"),
        width=width,
        cache_values=0 if encoder else min(_cache_values(header, architecture, width), 2**40),
        working_bytes=0 if embeds else min(_STEP_TOKENS * (activations + logits), 2**40),
        working_bytes_per_token=activations if embeds else 0,
    )


def _cache_values(header: Header, architecture: str, width: int) -> int:
    def number(key: str) -> int:
        return header.number(f"{architecture}.{key}")

    heads = number("attention.head_count")
    if not heads:  # A recurrent model.
        return 0
    layers = min(number("block_count") - number("attention.shared_kv_layers"), 2**10)
    kv_heads = header.numbers(f"{architecture}.attention.head_count_kv") or [heads]
    all_heads = sum(kv_heads[:layers]) if len(kv_heads) > 1 else kv_heads[0] * layers
    key = number("attention.key_length") or width // heads
    value = number("attention.value_length") or width // heads
    # Latent attention keeps keys alone, and a hybrid model attends only in every nth layer.
    per_head = key if number("attention.key_length_mla") else key + value
    return max(0, all_heads * per_head // (number("full_attention_interval") or 1))
