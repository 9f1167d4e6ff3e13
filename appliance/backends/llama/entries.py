"""A local model: its files, what inspection found, its projector and the owner's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from appliance.backends.llama.fitting import Demand
from appliance.config.models import ModelSettings
from appliance.engine.inspect.messages import Facts
from appliance.models.filenames import family_of, quantization_in
from appliance.models.volume import File, Found
from appliance.protocol.models import Model, ModelCapabilities

# The worker's own measure may lie a little above the line that inspection drew.
_SLACK = 32 * 2**20


@dataclass(frozen=True)
class Entry:
    found: Found
    facts: Facts
    settings: ModelSettings = field(repr=False)
    template: str | None = None
    digest: str | None = None
    projector: "Entry | None" = None

    @property
    def id(self) -> str:
        return self.found.id

    @property
    def fault(self) -> str | None:
        return self.facts.fault

    @property
    def embeds(self) -> bool:
        return "embeddings" in self.facts.capabilities

    @property
    def sees(self) -> bool:
        return bool(self.projector and "vision" in self.projector.facts.capabilities)

    @property
    def files(self) -> tuple[File, ...]:
        return self.found.files + (self.projector.files if self.projector else ())

    @cached_property
    def demand(self) -> Demand:
        facts, settings = self.facts, self.settings
        # A projector's scratch is about as large as its weights.
        vision = self.projector
        projector = 2 * vision.files[0].size + vision.facts.memory if vision else 0
        return Demand(
            model=self.id,
            fixed=facts.memory + projector + _SLACK,
            per_token=facts.memory_per_token,
            context=facts.context,
            exact=settings.context is not None,
            embeds=self.embeds,
            pinned=settings.pin,
            version=(*(file.stamp for file in self.files), self.template),
        )

    def described(self, context: int | None) -> Model:
        facts = self.facts
        able = facts.capabilities | ({"vision"} if self.sees else set())
        modified = max(file.modified_ns for file in self.found.files) / 1e9
        return Model(
            id=self.id,
            aliases=list(self.found.aliases),
            state="faulty" if self.fault else "available",
            fault=self.fault,
            backend="local",
            size=sum(file.size for file in self.files),
            digest=self.digest,
            modified_at=datetime.fromtimestamp(min(max(modified, 0), 2**33), UTC),
            architecture=facts.architecture,
            name=facts.name,
            parameters=facts.parameters,
            quantization=facts.quantization
            or (quantization_in(self.found.stem) or "").upper()
            or None,
            context_length=context,
            trained_context_length=facts.trained_context or None,
            embedding_length=facts.width or None,
            capabilities=ModelCapabilities.model_validate(dict.fromkeys(able, True)),
            pinned=self.settings.pin,
        )


def with_projectors(entries: Sequence[Entry]) -> list[Entry]:
    """Gives each model the projector beside it. One that belongs to no model is a fault."""
    projectors = [entry for entry in entries if entry.facts.projector]
    models = {entry.id: entry for entry in entries if not entry.facts.projector}
    strays = []
    # Of several for one model, the last stays: the one with the fuller name, or else the smaller.
    for projector in sorted(projectors, key=lambda p: (len(_family(p)), -p.files[0].size)):
        beside = [
            model
            for model in models.values()
            if model.found.folder == projector.found.folder and "chat" in model.facts.capabilities
        ]
        owners = _owners(projector, beside)
        models |= {model.id: replace(model, projector=projector) for model in owners}
        if not owners:
            fault = (
                "It is a projector, and no model beside it is clearly its own. Name it mmproj- and "
                "the model's name, or put the two in a folder of their own."
            )
            strays.append(replace(projector, facts=Facts(fault)))
    return [*models.values(), *strays]


def _owners(projector: Entry, models: list[Entry]) -> list[Entry]:
    family = _family(projector)
    if named := [model for model in models if model.found.receipt or _family(model) == family]:
        return named
    # A wrong projector would see nonsense, so a vaguer name must leave only one family.
    fitting = [
        model
        for model in models
        if projector.facts.width in {0, model.facts.width}
        and (family in _family(model) or _family(model) in family)
    ]
    return fitting if len({_family(model) for model in fitting}) == 1 else []


def _family(entry: Entry) -> str:
    return family_of(entry.found.stem)
