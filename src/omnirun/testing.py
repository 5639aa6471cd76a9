"""Real parts and real inputs, for testing or timing one part by itself. docs/parts.md has an example."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import attrs
import torch
from torch import Tensor

from omnirun.api.assemble import assemble
from omnirun.config.compose import compose_for_engine
from omnirun.config.parts import AutoDrafterConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.engine.step.protocols import Submission
from omnirun.errors import ConfigError
from omnirun.parts import Parts, RunnerContext, Span
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.system import machine

__all__ = ["Harness", "StepInputs"]

_ROOM_FOR_TEMPLATE = 32  # positions that a talker's prompter may add around the given tokens

P = ParamSpec("P")
T = TypeVar("T")


class StepInputs(NamedTuple):
    """What the parts get in a decode step, with a row for each request. They stay valid until the next `start`.

    The step feeds each prompt's last position. The engine's parts have run on it once, so a sampler that counts tokens
    for its penalties has counted these, and counts again with each call.
    """

    spans: dict[int, Span]
    """Each request's span, by its row."""
    states: Sequence[Tensor]
    """Each layer's input, and then the final normed state, as [batch, width]."""
    hidden: Tensor
    """The last of `states`."""
    logits: Tensor
    """Float32 [batch, vocab]."""
    tokens: Tensor
    """[batch]: what the sampler drew from the logits, as an MTP head gets it."""
    slots: Tensor
    """[batch]: each request's slot."""
    positions: Tensor
    """[batch]: the position that each request fed."""


class Harness:
    """A warmed-up engine with its insides open. It takes the same arguments as `omnirun.load`.

    Name your part in an override, such as `runner.sampler._target_=mine.Sampler`, and find it in `parts`. With
    `model.weights=random`, a preset needs no download. Nothing drafts unless an override asks for it, so that a step
    is one token, and the stock MTP head runs as yours would.
    """

    def __init__(
        self, runner: str | Mapping[Any, Any], *overrides: str, config_dir: str | os.PathLike[str] | None = None
    ) -> None:
        config = EngineConfig.from_tree(compose_for_engine(runner, overrides, config_dir))
        if config.talker:
            raise ConfigError("a harness holds one model. Use +runner=ar or +runner=ar_mtp.")
        self._assembly = assemble(_without_automatic_drafts(config))
        self._loop = self._assembly.loop
        self._ended: list[Result] = []

    @property
    def context(self) -> RunnerContext:
        """The context that the parts were built with, and with which you can build another."""
        return self._loop.runner.context

    @property
    def parts(self) -> Parts:
        """The engine's parts. Calling one directly is eager, so time it through `synchronized`."""
        return self._loop.runner.parts

    @property
    def recompiles(self) -> int:
        """How many shapes a compiled function has met since warm-up. Each runs uncompiled, and spoils a timing."""
        return self._assembly.compiler.recompiles

    def start(self, batch: int, *, prompt_tokens: int = 32, **fields: Any) -> StepInputs:
        """Drop any earlier requests, and prefill `batch` new ones. `fields` are those of `omnirun.Request`.

        Request `n` has the prompt `[n] * prompt_tokens` and the seed `n`, and does not stop at EOS. Raises ValueError.
        """
        loop = self._loop
        if not 1 <= batch <= loop.max_batch:
            raise ValueError(f"batch must be from 1 to {loop.max_batch}. For more, raise scheduler.max_batch.")
        if prompt_tokens < 1:
            raise ValueError("prompt_tokens must be at least 1.")
        loop.abort_all()
        self._ended.clear()
        processor = loop.input_processor
        max_tokens = max(processor.max_len - prompt_tokens - _ROOM_FOR_TEMPLATE, 2)
        submissions = []
        for index in range(batch):
            usual: dict[str, Any] = {"seed": index, "ignore_eos": True, "max_tokens": max_tokens}
            request = Request(token_ids=[index] * prompt_tokens, **(usual | fields))
            prepared = processor.prepare(processor.resolve(request), str(index))
            if prepared.max_tokens < 2:
                raise ValueError("max_tokens must be at least 2, so that the requests outlast their first token.")
            submissions.append(Submission(request=prepared, deliver=self._ended.append))
        needed = sum(loop.scheduler.pool.blocks_for(x.request.prompt.length + 1) for x in submissions)
        if needed > loop.scheduler.pool.size:
            raise ValueError(f"these prompts need {needed} blocks of the KV cache together. Raise cache.num_blocks.")
        for submission in submissions:
            loop.add(submission)
        # Requests that were prefilled early sit out, so that all of them are at their first decode together.
        # With overlap, a prompt has been fed one step before its first token is known.
        while not all(state.num_output_tokens for state in loop.requests.values()):
            prefilled = {key for key, x in loop.requests.items() if x.sequence.num_computed >= x.request.prompt.length}
            loop.step(held=prefilled)
            self._check_running()
        return self.synchronized(self._inputs)()

    def step(self) -> None:
        """Run one whole step of the engine on the started requests. Raises RuntimeError once one of them has ended."""
        self._loop.step()
        self._wait_for_device()
        self._check_running()

    def synchronized(self, function: Callable[P, T]) -> Callable[P, T]:
        """`function` as a step would run it: without gradients, and compiled if it is the engine's sampler or MTP head.

        The call returns when the device has finished.
        """
        as_in_a_step: Callable[..., Any] = function
        if function is self.parts.sampler:
            as_in_a_step = self._loop.runner.choose_tokens.sample
        elif function is self.parts.mtp_head:
            as_in_a_step = self._loop.runner.choose_tokens.complete_frames

        @functools.wraps(function, updated=())
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            with machine.own_modes(self.context.device):
                result: T = as_in_a_step(*args, **kwargs)
            self._wait_for_device()
            return result

        return run

    def _inputs(self) -> StepInputs:
        """Feeds each request's last computed position again, which writes the same KV and so changes nothing."""
        spans = []
        for key, state in self._loop.requests.items():
            request, slot = self.parts.request_store.find(key)
            spans.append(Span(request, slot, state.sequence.num_computed - 1, length=1, samples=True, drafts=()))
        batch, states, inputs, _ = self._loop.runner.run_backbone(self.parts.input_batch.prepare(spans))
        states = [state.clone() for state in states]
        tokens = self.parts.request_store.rows[inputs.slots, inputs.positions + 1, 0].long()
        return StepInputs(
            dict(batch.rows()), states, states[-1], inputs.logits.float(), tokens, inputs.slots, inputs.positions
        )

    def _wait_for_device(self) -> None:
        if self.context.device.type == "cuda":
            torch.cuda.synchronize(self.context.device)

    def _check_running(self) -> None:
        if self._ended:
            cause = self._ended[0].error or "it reached a stop or its length limit"
            raise RuntimeError(f"a request has ended, so the batch is no longer whole: {cause}")


def _without_automatic_drafts(config: EngineConfig) -> EngineConfig:
    parts = dict(config.parts)
    drafter = parts.get("drafter")
    if drafter and isinstance(drafter.config, AutoDrafterConfig) and drafter.config.max_tokens is None:
        del parts["drafter"]
    speculation = attrs.evolve(config.speculation, head_drafts=config.speculation.head_drafts or 0)
    return attrs.evolve(config, parts=parts, speculation=speculation)
