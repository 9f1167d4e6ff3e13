"""How much of a model goes to the GPUs. Arithmetic only."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

DRIVER_MEMORY = 384 * 2**20
"""The main memory that a discrete GPU's driver takes in a worker."""
EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"


def most_spare_memory(cache: int) -> int:
    """What a worker can use beside a KV cache of this size: a third to mirror, the rest to park."""
    return max(768 * 2**20, 3 * cache)


@dataclass(frozen=True)
class Offload:
    """The last layers go to the GPUs. The output counts as a layer, and is the very last."""

    layers: dict[int, int] = field(default_factory=dict)
    """How many each GPU takes, by its handle, in the order of the layers."""
    experts_from: int = 0
    """The experts of the layers before this one stay in main memory."""
    size: int = 0
    """Bytes of weights and cache on the GPUs."""


@dataclass(frozen=True)
class Weights:
    """Bytes, by layer."""

    dense: list[int]
    experts: list[int]

    @classmethod
    def of(cls, tensors: dict[str, int], layers: int) -> Self:
        dense, experts = [0] * (layers + 1), [0] * (layers + 1)
        for name, size in tensors.items():
            if block := re.match(r"blk\.(\d+)\.", name):
                if int(block[1]) < layers:  # Later ones predict further tokens, and are not loaded.
                    (experts if re.search(EXPERT_TENSORS, name) else dense)[int(block[1])] += size
            elif name.startswith("output"):
                dense[-1] += size
        if "output.weight" not in tensors:
            dense[-1] += tensors.get("token_embd.weight", 0)
        return cls(dense, experts)


def fit(weights: Weights, cache: int, rooms: dict[int, int]) -> Offload:
    """`cache` is the KV cache's bytes, which go where their layers do. `rooms` are by handle.

    Experts leave first: a token uses few of them, so they cost the least time for their size.
    """
    layers = len(weights.dense) - 1
    fixed = [size + -(-cache // layers) for size in weights.dense[:-1]] + weights.dense[-1:]
    for experts_from in range(layers + 1) if any(weights.experts) else [0]:
        sizes = [
            size + (weights.experts[layer] if layer >= experts_from else 0)
            for layer, size in enumerate(fixed)
        ]
        taken = _deal(sizes, rooms)
        if taken.total() == len(sizes):
            break
    counts = {handle: taken[handle] for handle in rooms if taken[handle]}
    return Offload(counts, experts_from, sum(sizes[len(sizes) - taken.total() :]))


def _deal(sizes: list[int], rooms: dict[int, int]) -> Counter[int]:
    """Fill the GPUs from the last layer backwards."""
    left, taken = list(sizes), Counter[int]()
    for handle, room in reversed(rooms.items()):
        while left and left[-1] <= room:
            room -= left.pop()
            taken[handle] += 1
    return taken
