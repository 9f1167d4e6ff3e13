"""The engine in this process, on a tiny model, beside a plain context that checks its answers."""

import json
from array import array
from dataclasses import dataclass, field

import numpy as np

from appliance.engine import messages
from appliance.engine.generator import Generator
from appliance.engine.native.context import Context, Shape
from appliance.engine.output import Reader
from appliance.engine.preparation import Preparer
from appliance.engine.prompt import Prompter
from appliance.engine.sampling import default_sampling, log_probabilities
from appliance.engine.scheduling.costs import Costs
from appliance.engine.scheduling.planner import Planner
from appliance.protocol.base import now
from appliance.protocol.requests import ResponseRequest
from tests.support.tiny_models import TEMPLATE

# The cache holds 16-bit floats, and kernels for one token and for several round differently.
ROUNDING = 0.02


class FlatCosts(Costs):
    """Every step takes the same time, so the planner batches and drafts all it can."""

    def __init__(self):
        super().__init__(1)

    def step(self, size, depth, answers=1):
        return 1

    def note_chunk(self, size, seconds):
        pass


class SteepCosts(FlatCosts):
    """A larger step takes so much longer that answers take turns."""

    def step(self, size, depth, answers=1):
        return size**2


@dataclass
class Result:
    generation: object
    is_greedy: bool
    outputs: list = field(default_factory=list)
    failure: object = None

    @property
    def deltas(self):
        return [delta for output in self.outputs for delta in json.loads(output.deltas)]

    @property
    def text(self):
        return "".join(delta["delta"] for delta in self.deltas)

    @property
    def logprobs(self):
        return [entry for delta in self.deltas for entry in delta["logprobs"]]

    @property
    def ending(self):
        return self.outputs[-1].ending

    @property
    def recorded(self):
        return array("i", b"".join(output.record for output in self.outputs)[16:]).tolist()


class Rig:
    def __init__(self, model, cells=512, slots=4, parking=2**24, drafts=True, mirror=0, costs=None):
        self.model = model
        self.context = Context(model, Shape(cells, slots, 128, 64, 1, mirror=mirror))
        self.plain = Context(model, Shape(cells, 1, cells, cells, 1))
        drafts = drafts and self.context.rewinds
        planner = Planner(costs or FlatCosts(), self.context.batch, 64, drafts, turns=True)
        self.prompter = Prompter(model.vocabulary, TEMPLATE)
        reader = Reader(model.vocabulary, TEMPLATE, native_tools=False)
        defaults = default_sampling(model.metadata)
        self.preparer = Preparer(model.vocabulary, self.prompter, reader, defaults, cells, b"tiny")
        self.generator = Generator(self.context, planner, parking, self._receive, lambda: None)
        self.results, self.disk = {}, []
        self.steps = 0

    def close(self):
        self.context.close()
        self.plain.close()

    def submit(self, prompt, tokens=12, owner="phone", resume=b"", **settings):
        settings = {"raw": True, "temperature": 0, "logprobs": 0, "seed": 1} | settings
        request = ResponseRequest(model="tiny", input=prompt, max_output_tokens=tokens, **settings)
        job = len(self.results) + 1
        generation = self.preparer.prepare(
            messages.Generate(job, owner, request.model_dump_json().encode(), now(), resume)
        )
        self.results[job] = Result(
            generation, request.temperature == 0 and not (request.logit_bias or request.format)
        )
        self.generator.add(generation)
        return self.results[job]

    def step(self):
        self.steps += 1
        return self.generator.work() == 0

    def run(self):
        while self.step():
            assert self.steps < 20_000

    def ask(self, prompt, tokens=12, **settings):
        result = self.submit(prompt, tokens, **settings)
        self.run()
        return result

    def error(self, result):
        """How far its log-probabilities lie from those of one plain pass over the same tokens.

        For a greedy answer, also how far a token lies below the best, which only a near-tie may.
        """
        errors = []
        for (token, logits), said in zip(self.plain_pass(result), result.logprobs, strict=True):
            errors.append(abs(log_probabilities(logits, 0)[0][token] - said["logprob"]))
            if result.is_greedy:
                errors.append((logits.max() - logits[token]) / 2)  # Each of the two is rounded.
        return np.max(errors)  # Unlike `max`, it passes on a NaN.

    def plain_pass(self, result):
        """Each token of the answer, with the logits before it."""
        sequence = result.generation.sequence
        answer = sequence.tokens[sequence.prompt_length :]
        self.plain.clear()
        done = position = 0
        for image in result.generation.images.values():
            self.plain.add(0, position, sequence.tokens[done : image.start], outputs=0)
            self.plain.compute()
            position += image.start - done
            image.evaluate(self.plain.pointer, 0, position)
            done, position = image.start + image.cells, position + image.positions
        last = self.plain.add(0, position, sequence.tokens[done:-1], outputs=len(answer))
        self.plain.compute()
        rows = range(last - len(answer) + 1, last + 1)
        return zip(answer, map(self.plain.logits, rows), strict=True)

    def _receive(self, *received):
        for message in received:
            if isinstance(message, messages.Output):
                self.results[message.job].outputs.append(message)
            elif isinstance(message, messages.Failed):
                self.results[message.job].failure = message
            else:
                self.disk.append(message)


def prose(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnop"), length))
