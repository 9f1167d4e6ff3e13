"""The arithmetic of memory: what a model is granted, and who leaves to make room for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from appliance.engine.offload import DRIVER_MEMORY, most_spare_memory
from appliance.protocol.errors import Problem

_COMFORTABLE_CONTEXT = 4096
_SMALLEST_CONTEXT = 512
_CONTEXT_STEP = 256  # llama.cpp rounds a context up to a multiple of this.
_HEADROOM = 2**30
_LEAST_HEADROOM = 2**28  # A worker with the smallest embedders takes nearly this.
_PARKING = 2**29


@dataclass(frozen=True)
class Capacity:
    """Bytes for all loaded models together."""

    main: int
    gpu: int = 0


@dataclass(frozen=True)
class Demand:
    model: str
    fixed: int
    """Bytes, whatever the context."""
    per_token: int
    context: int
    exact: bool = False
    """The owner chose the context, so a smaller one will not do."""
    embeds: bool = False
    pinned: bool = False
    version: Hashable = None
    """Stands for the files. A loaded model serves only the demand that it was loaded for."""

    def size(self, context: int) -> int:
        return self.fixed + self.per_token * context

    @property
    def least_context(self) -> int:
        return self.context if self.exact else min(self.context, _SMALLEST_CONTEXT)


@dataclass(frozen=True)
class Grant:
    context: int
    size: int
    """What counts against the capacity."""
    memory: int
    """Main memory for the worker. What the model leaves of it parks idle conversations."""
    shortfall: int
    """Bytes that other models must give up first."""


class Tenant(Protocol):
    demand: Demand
    size: int


T = TypeVar("T", bound=Tenant)


def grant_for(demand: Demand, capacity: Capacity, tenants: Sequence[Tenant]) -> Grant:
    """Raises `insufficient_memory` if the model would not fit beside the pinned ones alone."""
    pinned = [tenant for tenant in tenants if tenant.demand.pinned]
    least = demand.size(demand.least_context) + _total(pinned)
    # A model that fits the GPU is fitted to the GPU, and others leave to let it all in.
    pool = capacity.gpu if least <= capacity.gpu else capacity.gpu + capacity.main
    if least > pool:
        raise _too_large(demand, pool, pinned)
    room = pool - _total(pinned)
    headroom = _headroom(demand, pool, tenants)
    parking = 0 if demand.embeds else min(_PARKING, capacity.main // 8)
    context = max(
        demand.least_context,
        0 if demand.embeds else min(_COMFORTABLE_CONTEXT, _fitting(demand, room)),
        _fitting(demand, room - headroom - (0 if capacity.gpu else parking)),
    )
    size = demand.size(context)
    left = pool - _total(tenants) - size
    most_parking = 0 if demand.embeds else most_spare_memory(demand.per_token * context)
    if capacity.gpu:
        overflow = min(size, max(0, size + _total(tenants) - capacity.gpu))
        memory = overflow + DRIVER_MEMORY + min(size + most_parking, capacity.main // 4)
        return Grant(context, size, min(memory, capacity.main), max(0, -left))
    # Parking never evicts a model, and takes at most half of what another could use.
    for_others = min(headroom, room - size) - _total(_companions(demand, tenants))
    spare = max(0, left - max(0, for_others))
    # A pinned model never gives its share back.
    extra = 0 if demand.pinned else spare // 2
    memory = size + min(most_parking, max(min(parking, spare), extra))
    return Grant(context, memory, memory, max(0, -left))


def fewest_to_free(shortfall: int, candidates: Sequence[T]) -> list[T]:
    """Enough of the candidates, earlier ones first, and none that could as well stay."""
    chosen = list(candidates)
    for tenant in reversed(candidates):
        if _total(chosen) - tenant.size >= shortfall:
            chosen.remove(tenant)
    return chosen


def readable_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _companions(demand: Demand, tenants: Sequence[Tenant]) -> list[Tenant]:
    """Applications use a chat model and an embedder in turn, so each leaves room for the other.

    Two chat models take turns instead of halving their contexts.
    """
    return [t for t in tenants if not t.demand.pinned and (demand.embeds or t.demand.embeds)]


def _headroom(demand: Demand, pool: int, tenants: Sequence[Tenant]) -> int:
    for_an_embedder = 0 if demand.embeds else min(_HEADROOM, max(_LEAST_HEADROOM, pool // 4))
    return max(_total(_companions(demand, tenants)), for_an_embedder)


def _fitting(demand: Demand, room: int) -> int:
    if demand.size(demand.context) <= room:
        return demand.context
    tokens = (room - demand.fixed) // max(demand.per_token, 1)
    return tokens - tokens % _CONTEXT_STEP


def _total(tenants: Sequence[Tenant]) -> int:
    return sum(tenant.size for tenant in tenants)


def _too_large(demand: Demand, pool: int, pinned: Sequence[Tenant]) -> Problem:
    detail = (
        f"{demand.model} needs {readable_size(demand.size(demand.least_context))} of memory with "
        f"a context of {demand.least_context} tokens, and all models together may take "
        f"{readable_size(pool)}"
    )
    fixes = ["Use a smaller model or quantisation"]
    if pinned:
        detail += f", of which pinned ones hold {readable_size(_total(pinned))}"
        fixes.append("unload " + " and ".join(tenant.demand.model for tenant in pinned))
    if demand.exact:
        fixes.append("lower its `context` setting")
    return Problem(
        "insufficient_memory",
        f"{detail}. {', '.join(fixes)}, or free memory (`memory.limit` and a container's limit "
        "count too).",
    )
