"""Runs an embedding model's jobs, several texts to a step."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from appliance.engine.messages import Cancel, Embed, Embedded, Failed, Message
from appliance.engine.native.context import Context
from appliance.engine.native.vocabulary import Vocabulary
from appliance.protocol.errors import Problem

# Attention costs the square of a step's tokens, across texts too. Only a GPU gains by more.
_STEP_TOKENS = 256
_DAMAGED = "The model's vector holds no numbers: its weights are damaged. Fetch it again."


@dataclass(eq=False)
class Embedding:
    job: int
    owner: str
    texts: list[list[int]]
    dimensions: int | None
    vectors: list[bytes] = field(default_factory=list)
    finite: bool = True


class Embedder:
    def __init__(self, context: Context, vocabulary: Vocabulary, send: Callable[..., None]) -> None:
        self._context = context
        self._vocabulary = vocabulary
        self._send = send
        self._queues: dict[str, deque[Embedding]] = {}
        self._frame = vocabulary.tokenize("", framed=True)

    def prepare(self, message: Embed) -> Embedding:
        """It is called off the thread of the steps."""
        if (message.dimensions or 0) > self._context.width:
            raise Problem(
                "invalid_request",
                f"This model's vectors have {self._context.width} dimensions. Ask for no more.",
                param="dimensions",
            )
        texts = [self._tokenize(i, text, message.truncate) for i, text in enumerate(message.texts)]
        return Embedding(message.job, message.owner, texts, message.dimensions)

    def add(self, embedding: Embedding) -> None:
        self._queues.setdefault(embedding.owner, deque()).append(embedding)

    def handle(self, message: Message) -> None:
        if isinstance(message, Cancel):
            for owner, queue in self._queues.items():
                self._queues[owner] = deque(each for each in queue if each.job != message.job)

    def work(self) -> float | None:
        """One step for one device. Devices take turns, and so do a device's jobs."""
        owner = next((owner for owner, queue in self._queues.items() if queue), None)
        if owner is None:
            self._context.rest()
            return None
        queue = self._queues[owner] = self._queues.pop(owner)
        members = self._fill(queue)
        self._context.compute()
        for slot, embedding in enumerate(members):
            vector = self._context.embedding(slot)[: embedding.dimensions]
            length = np.linalg.norm(vector)
            embedding.finite &= bool(np.isfinite(length))
            embedding.vectors.append((vector / (length or 1)).astype("<f4").tobytes())
        self._context.clear()
        for embedding in dict.fromkeys(members):
            queue.popleft()
            if not embedding.finite:
                self._send(Failed("invalid_output", _DAMAGED, job=embedding.job))
            elif len(embedding.vectors) < len(embedding.texts):
                queue.append(embedding)
            else:
                tokens = sum(map(len, embedding.texts))
                self._send(Embedded(embedding.job, embedding.vectors, tokens))
        return 0

    def _fill(self, queue: deque[Embedding]) -> list[Embedding]:
        """Put texts in the next step. Returns the job of each."""
        context = self._context
        room = context.batch if context.on_gpu else min(_STEP_TOKENS, context.batch)
        members: list[Embedding] = []
        for embedding in queue:
            for tokens in embedding.texts[len(embedding.vectors) :]:
                if members and (len(tokens) > room or len(members) == context.slots):
                    return members
                context.add(len(members), 0, tokens, outputs=len(tokens))
                members.append(embedding)
                room -= len(tokens)
        return members

    def _tokenize(self, index: int, text: str, truncate: bool) -> list[int]:
        # Tokenising takes twenty times a text's size, so it stops well past the limit.
        limit = self._context.cells
        read = 16 * limit
        while True:
            tokens = self._vocabulary.tokenize(text[:read], framed=True)
            if read >= len(text) or len(tokens) > 2 * limit:
                break
            read *= 2
        if not tokens:
            raise Problem("invalid_request", f"Input {index} is empty. Send text.", param="input")
        if len(tokens) <= limit:
            return tokens
        if not truncate:
            count = len(tokens) if read >= len(text) else f"over {2 * limit}"
            raise Problem(
                "context_length_exceeded",
                f"Input {index} has {count} tokens, and the model takes {limit}. Split it, "
                "or set truncate.",
                param="input",
            )
        closing = tokens[-1:] if tokens[-1:] == self._frame[-1:] else []
        return tokens[: limit - len(closing)] + closing
