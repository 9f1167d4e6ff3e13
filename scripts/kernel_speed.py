"""Compares the image's llama.cpp with a native build: give both the same GGUF file.

It prints tokens per second on all cores, so leave the machine alone meanwhile.
"""

import os
import statistics
import sys
import time

import llama_cpp as llama

from appliance.engine.hardware import default_threads
from appliance.engine.native import library
from appliance.engine.native.pool import Pool

PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 256, 96, 3


def rate(context: llama.llama_context_p, batches: list[int]) -> float:
    start = time.perf_counter()
    for size in batches:
        tokens = (llama.llama_token * size)(*range(100, 100 + size))
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, size)) != 0:
            sys.exit("llama.cpp could not decode.")
    return sum(batches) / (time.perf_counter() - start)


def main() -> None:
    library.start()
    path = os.fsencode(sys.argv[1])
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp could not load {sys.argv[1]}.")
    context = llama.llama_init_from_model(model, llama.llama_context_default_params())
    Pool(context, default_threads())
    rounds = []
    for _ in range(ROUNDS):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        rounds.append((rate(context, [PROMPT_TOKENS]), rate(context, [1] * ANSWER_TOKENS)))
    prompt, answer = map(statistics.median, zip(*rounds, strict=True))
    print(f"prompt {prompt:.0f} answer {answer:.1f}")


if __name__ == "__main__":
    main()
