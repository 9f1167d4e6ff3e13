"""Ollama's `options` and `keep_alive`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from appliance.dialects.fields import Fields, Refusal, TextOr
from appliance.protocol.base import Float, Int

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_TERM.pattern})+")
_BARE = re.compile(rf"[-+]?{_NUMBER}")
_LONGEST = 1e9
_WHOLE_CONTEXT = 2**31 - 1


def _seconds(value: object) -> object:
    """Read a number, or a duration as Go writes one. Negative means for ever, as in LMSP."""
    if isinstance(value, str):
        if _BARE.fullmatch(value):
            value = float(value)
        elif len(value) <= 100 and _DURATION.fullmatch(value):
            seconds = sum(float(count) * _SECONDS[unit] for count, unit in _TERM.findall(value))
            value = -seconds if value[0] == "-" else seconds
        else:
            raise ValueError('give seconds, or a duration such as "5m" or "1h30m"')
    return -1 if isinstance(value, int | float) and not 0 <= value <= _LONGEST else value


class RunBody(Fields):
    model: str
    keep_alive: Annotated[Float, BeforeValidator(_seconds)] | None = None


class Options(Fields):
    """The ranges are checked by LMSP, under the same names."""

    # These say how to load a model, which is the owner's to say: a client's `num_ctx` never
    # causes a reload. The last three belong to features that are off.
    IGNORED = frozenset(
        {
            "draft_num_predict",
            "embedding_only",
            "f16_kv",
            "logits_all",
            "low_vram",
            "main_gpu",
            "num_batch",
            "num_ctx",
            "num_gpu",
            "num_thread",
            "numa",
            "use_mlock",
            "use_mmap",
            "vocab_only",
            "mirostat_eta",
            "mirostat_tau",
            "num_keep",
        }
    )
    REFUSED = {
        "mirostat": Refusal("there is no such sampler; use min_p", unless=(0,)),
        "tfs_z": Refusal("there is no such sampler; use min_p", unless=(0, 1)),
        "penalize_newline": Refusal("penalties hold for every token alike", unless=(True,)),
    }

    temperature: Float | None = None
    top_p: Float | None = None
    min_p: Float | None = None
    typical_p: Float | None = None
    repeat_penalty: Float | None = None
    presence_penalty: Float | None = None
    frequency_penalty: Float | None = None
    stop: TextOr[str] = Field(default_factory=list)
    top_k: Int | None = None
    repeat_last_n: Int | None = None
    num_predict: Int = Field(default=-1, le=_WHOLE_CONTEXT)
    seed: Int = -1

    def settings(self) -> dict[str, Any]:
        """As LMSP has them. Ollama says "no limit" or "any" with a negative number."""
        return self.model_dump(exclude={"num_predict"}) | {
            "top_k": self.top_k and max(self.top_k, 0),
            "repeat_last_n": _WHOLE_CONTEXT if self.repeat_last_n == -1 else self.repeat_last_n,
            "max_output_tokens": self.num_predict if self.num_predict > 0 else None,
            "seed": None if self.seed == -1 else self.seed,
        }
