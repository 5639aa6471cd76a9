"""Loads one side, then answers each line of work with the seconds that it took."""

import importlib
import json
import os
import random
import sys
import time


def main(module: str, settings: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    try:
        generate = importlib.import_module(f"benchmarks.helpers.sides.{module}").load(**json.loads(settings))
    except ValueError as error:  # as omnirun's ConfigError is
        print("refused:", *str(error).split(), file=replies)
        raise
    print("ready", file=replies)
    rng = random.Random(0)  # each round has new prompts, so that none is found in a prefix cache
    for work in map(json.loads, sys.stdin):
        longest = work["input_tokens"]
        lengths = rng.choices(range(work["shortest_input"] or longest, longest + 1), k=work["requests"])
        prompts = [rng.choices(range(256), k=length) for length in lengths]
        started = time.perf_counter()
        made = generate(prompts, work["output_tokens"], **work["fields"])
        seconds = time.perf_counter() - started
        if made != [work["output_tokens"]] * len(prompts):
            sys.exit(f"{module} made {made} tokens, and not the {work['output_tokens']} that each request asked for")
        print(seconds, file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
