"""The one list of models, over all backends, and what a name means in it."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.backends.contract import Backend
from appliance.config import Settings
from appliance.config.models import ModelSettings
from appliance.models.names import without_latest
from appliance.protocol.errors import Problem
from appliance.protocol.models import Model

# How long a request waits for a model that a backend is about to list.
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Listing:
    model: Model
    backend: Backend
    settings: ModelSettings


class Catalog:
    def __init__(self, settings: Settings, backends: Sequence[Backend]) -> None:
        self._settings = settings
        self._backends = backends

    async def models(self) -> list[Model]:
        await self._refresh()
        names = self._names()
        aliases: dict[str, list[str]] = {}
        for name, (model, _) in names.items():
            aliases.setdefault(model.id, []).append(name)
        return [
            names[own][0].model_copy(update={"aliases": others})
            for _, (own, *others) in sorted(aliases.items())
        ]

    async def get(self, name: str) -> Model:
        listing = await self.resolve(name)
        return next((m for m in await self.models() if m.id == listing.model.id), listing.model)

    async def resolve(self, name: str) -> Listing:
        if listing := self._find(name):
            return listing
        deadline = time.monotonic() + _PATIENCE_SECONDS
        pause = 0.0
        while True:
            await self._refresh()
            # Not after `explain_missing`: a backend takes the next refresh for the same caller's.
            await asyncio.sleep(pause)
            if listing := self._find(name):
                return listing
            reasons = (backend.explain_missing(name) for backend in self._backends)
            reason = next(filter(None, reasons), None) or self._not_found(name)
            if reason.retry_after != 0 or time.monotonic() > deadline:
                raise reason
            pause = 0.05

    async def load(self, name: str, keep_alive: float | None = None) -> Model:
        listing = await self.resolve(name)
        await listing.backend.load(listing.model.id, keep_alive)
        return await self.get(listing.model.id)

    async def unload(self, name: str) -> Model:
        listing = await self.resolve(name)
        await listing.backend.unload(listing.model.id)
        return await self.get(listing.model.id)

    async def delete(self, name: str) -> None:
        listing = await self.resolve(name)
        await listing.backend.delete(listing.model.id)

    async def _refresh(self) -> None:
        await asyncio.gather(*(backend.refresh() for backend in self._backends))

    def _find(self, name: str) -> Listing | None:
        names = self._names()
        wanted = name.strip().lower()
        found = names.get(wanted) or names.get(without_latest(wanted))
        return Listing(*found, self._settings.for_model(_own_names(found[0]))) if found else None

    def _names(self) -> dict[str, tuple[Model, Backend]]:
        """By lower-case name: first the ids, then the owner's aliases, then the backends' own.

        An alias that fits two models names neither.
        """
        entries = [(model, backend) for backend in self._backends for model in backend.models()]
        names: dict[str, tuple[Model, Backend]] = {}
        for entry in entries:
            names.setdefault(entry[0].id.lower(), entry)
        own = [_own_names(model) for model, _ in entries]
        owners = [{a.lower() for a in self._settings.for_model(known).aliases} for known in own]
        for claims in (owners, own):
            fits = Counter(alias for claim in claims for alias in claim)
            for entry, claim in zip(entries, claims, strict=True):
                for alias in sorted(claim):
                    if fits[alias] == 1:
                        names.setdefault(alias, entry)
        return names

    def _not_found(self, name: str) -> Problem:
        ids = sorted(model.id for backend in self._backends for model in backend.models())
        listed = ", ".join(ids[:8]) + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
        choose = f"Use one of {listed}, or have" if ids else "There are no models yet. Have"
        return Problem(
            "model_not_found",
            f"The model {name[:200]!r} was not found. {choose} an admin run "
            "`lmsp pull OWNER/REPO`.",
            param="model",
        )


def _own_names(model: Model) -> set[str]:
    return {name.lower() for name in (model.id, model.id.rsplit(":", 1)[0], *model.aliases)}
