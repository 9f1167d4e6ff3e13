"""Turns a request into a job that is ready to run. It is called off the thread of the steps."""

from dataclasses import dataclass

from appliance.engine.generation import Generation
from appliance.engine.messages import Generate
from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output import Reader
from appliance.engine.prompt import Prompter
from appliance.engine.sampling import Sampler
from appliance.engine.sequence import Sequence
from appliance.protocol.requests import ResponseRequest, Sampling


@dataclass(frozen=True)
class Preparer:
    vocabulary: Vocabulary
    prompter: Prompter
    reader: Reader
    defaults: Sampling
    context: int
    fingerprint: bytes

    def prepare(self, message: Generate) -> Generation:
        request = ResponseRequest.model_validate_json(message.request)
        sampler = Sampler(request, self.defaults, self.vocabulary.size)
        prompt = self.prompter.build(request, message.created_at, self.context, message.owner)
        length = len(prompt.tokens)
        sequence = Sequence(
            message.owner,
            list(prompt.tokens),
            prompt_length=length,
            limit=min(self.context, length + (request.max_output_tokens or self.context)),
            persistent=bool(request.disk_cache),
            repeatable=message.repeatable,
            images=prompt.images,
        )
        answer = self.reader.start(request, prompt.tail, message.owner)
        generation = Generation(
            message.job, sequence, request, prompt, answer, sampler, self.vocabulary
        )
        generation.start(self.fingerprint, message.resume)
        return generation

    def forget(self) -> None:
        """Erase the texts and the schemas that were remembered from requests."""
        self.prompter.forget()
        self.reader.forget()
