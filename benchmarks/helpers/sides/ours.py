"""omnirun, through its public API alone."""

import logging

import torch

import omnirun
from benchmarks.helpers.sides import Generate


def _fail(record: logging.LogRecord) -> bool:
    """After warm-up, the compiler speaks only to say that something runs uncompiled."""
    raise RuntimeError(record.getMessage())


def load(runner: str, overrides: list[str], fields: dict | None = None) -> Generate:
    """`fields` go into every request, and so do those of the work."""
    engine = omnirun.load(runner, *overrides)
    torch.compiler.set_stance("fail_on_recompile")
    logging.getLogger("omnirun.runner.compile.compiler").addFilter(_fail)

    def generate(prompts: list[list[int]], count: int, **own: object) -> list[int]:
        results = engine.generate(
            omnirun.Request(token_ids=prompt, max_tokens=count, ignore_eos=True, seed=seed, **fields or {}, **own)
            for seed, prompt in enumerate(prompts)
        )
        if failed := next((result for result in results if result.error), None):
            raise RuntimeError(failed.error)
        return [len(r.token_ids) if r.audio is None else len(r.audio) // 1920 for r in results]

    return generate
