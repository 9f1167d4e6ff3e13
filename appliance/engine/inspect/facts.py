"""What a model is, what it can do and how much memory it takes."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

from gguf import LlamaFileType, PoolingType
from msgspec.structs import replace

from appliance.engine.inspect.header import Faulty, Header
from appliance.engine.inspect.messages import Facts, Subject
from appliance.engine.layout import lay_out
from appliance.engine.messages import Load
from appliance.engine.native.model import Model
from appliance.engine.output.families import reasons
from appliance.engine.prompt import Prompter
from appliance.engine.prompt.images import DECODING_MEMORY
from appliance.protocol.errors import Problem

_QUANTIZATIONS = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
_POOLED = {PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST}
_WORKING_CONTEXT = 32768
_EMBEDDING_CONTEXT = 8192
_SMALL_CONTEXT = 256


def facts_of(subject: Subject, header: Header) -> Facts:
    """Raises `Faulty`."""
    if header.text("general.architecture") == "clip":
        return _projector(header)
    _check_is_model(header, len(subject.files))
    try:
        capabilities = frozenset(_capabilities(header, subject))
        return _measured(replace(_described(header, subject), capabilities=capabilities), subject)
    except Problem as problem:
        raise Faulty(problem.detail) from None


def _projector(header: Header) -> Facts:
    sees = header.number("clip.has_vision_encoder")
    return Facts(
        projector=True,
        width=header.number("clip.vision.projection_dim"),
        capabilities=frozenset(["vision"] if sees else []),
        memory=DECODING_MEMORY,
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


def _capabilities(header: Header, subject: Subject) -> Iterator[str]:
    with Model(list(map(Path, subject.files)), vocab_only=True) as model:
        if _embeds(header):
            yield "embeddings"
            return
        yield from ("completion", "structured_output")
        if model.vocabulary.infill:
            yield "infill"
        template = subject.template or header.text("tokenizer.chat_template")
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


def _described(header: Header, subject: Subject) -> Facts:
    architecture = header.text("general.architecture") or ""
    trained = header.number(f"{architecture}.context_length")
    wanted = subject.context or (_EMBEDDING_CONTEXT if _embeds(header) else _WORKING_CONTEXT)
    file_type = header.numbers("general.file_type")
    return Facts(
        architecture=architecture[:100],
        name=(header.text("general.name") or "")[:200] or None,
        parameters=min(sum(map(prod, header.shapes.values())), 2**53),
        quantization=_QUANTIZATIONS.get(file_type[0]) if file_type else None,
        trained_context=trained,
        width=header.number(f"{architecture}.embedding_length"),
        context=min(wanted, trained or wanted),
    )


def _measured(facts: Facts, subject: Subject) -> Facts:
    """By the worker's own method, which also finds a tensor that is missing or misshapen."""

    def memory(context: int) -> int:
        load = Load(
            files=list(subject.files),
            context=context,
            memory=2**62,
            embeddings="embeddings" in facts.capabilities,
            kv_type=subject.kv_type,
            device="cpu",
            threads=1,
        )
        return lay_out(load).memory

    most = memory(facts.context)
    if facts.context <= _SMALL_CONTEXT:
        return replace(facts, memory=most)
    per_token = max(0, most - memory(_SMALL_CONTEXT)) // (facts.context - _SMALL_CONTEXT)
    return replace(facts, memory=most - per_token * facts.context, memory_per_token=per_token)
