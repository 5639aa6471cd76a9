"""The step loop's interface: what a client submits, how a request ends, and the calls that a loop takes."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import attrs
import torch

from omnirun.engine.inputs.processor import InputProcessor
from omnirun.errors import Failure, RequestError
from omnirun.models.loading.places import WeightUpdate
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import FinishReason, Result, Samples
from omnirun.runner.compile.function import RunsAs
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.sequence import Sequence

Command = Callable[[], object]  # It runs between two steps, in the thread that runs them.
FirstAudioSink = Callable[[str, Samples, int], bool]  # takes a request's id, samples and their rate


@attrs.frozen(eq=False)
class Listener:
    """Someone who plays a stream of speech as it comes. Requests that share one are added in the order of hearing."""

    speed: float = 1.0  # the seconds of the codec's audio that are played in one second


@attrs.frozen(kw_only=True)
class Submission:
    """A request, and where its output goes. Both callbacks run in the thread that runs the steps."""

    request: PreparedRequest
    deliver: Callable[[Result], None]
    index: int = 0  # becomes `Result.index`
    streams: bool = False  # deliver output as it comes, and not only at the end
    is_open: bool = False  # its prompt comes in updates, and `request` has only its settings
    first_audio_sink: FirstAudioSink | None = None
    listener: Listener | None = None
    submitted: float = attrs.Factory(time.perf_counter)

    @property
    def key(self) -> int:
        return self.request.key


class Stop(NamedTuple):
    """Why a request, or one turn of an open request, has ended."""

    reason: FinishReason
    failure: Failure | None = None

    @classmethod
    def error(cls, failure: Failure) -> "Stop":
        return cls("error", failure)

    @classmethod
    def refusal(cls, error: RequestError) -> "Stop":
        return cls.error(Failure("request", str(error)))

    @classmethod
    def of(cls, result: Result) -> "Stop | None":
        """How a request ended, if this is its last chunk."""
        if result.finish_reason is None:
            return None
        failure = Failure(result.error_kind or "engine", result.error) if result.error else None
        return cls(result.finish_reason, failure)

    def applied_to(self, result: Result) -> Result:
        """`result` as its request's last chunk."""
        kind, message = self.failure or (None, None)
        return attrs.evolve(result, finish_reason=self.reason, error=message, error_kind=kind)


ABORT = Stop("abort")


class Inbox(Protocol):
    """What a client may ask of a loop. Requests are named by their keys."""

    def add(self, submission: Submission) -> None: ...

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        """Give an open request more input, or only the news that this is its `last`. A finished one ignores it."""

    def finish(self, key: int, stop: Stop) -> None:
        """End a request now, and deliver what it has so far. A finished one ignores it."""


class Loop(Inbox, Protocol):
    """What an engine drives: one StepLoop, or a Pipeline of two.

    It is not thread-safe. Other threads reach it through the commands that `step` takes.
    """

    max_batch: int
    device: torch.device  # that of the input processor's model

    @property
    def input_processor(self) -> InputProcessor: ...

    @property
    def has_work(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """The exception that broke a step, until a later step has given output."""

    @property
    def has_grammar_threads(self) -> bool:
        """Whether some request has a thread of its own, which a forked child would lack."""

    def step(self, commands: Iterable[Command] = ()) -> None:
        """Run the commands, and then one step. If it raises, every request has been failed."""

    def describe_parts(self) -> dict[str, RunsAs]:
        """How the backbone, the sampler and, in a loop that speaks, the MTP head and the codec run."""

    def abort_all(self) -> None: ...

    def update_weights(self, update: WeightUpdate) -> None:
        """Write to the input processor's model, when the loop has no work. Raises RuntimeError if it cannot now."""


class Connector(Protocol):
    """Moves tensors between this engine and others, around each forward."""

    def before_forward(self, plan: SchedulerOutput) -> SchedulerOutput:
        """Put in place what others have computed. Returns the plan without the work that this saves."""

    def after_forward(self, plan: SchedulerOutput, sequences: Mapping[int, Sequence]) -> dict[int, Failure]:
        """Send what this step has completed. Returns the failures, by request key."""

    def counts(self) -> dict[str, int]: ...
