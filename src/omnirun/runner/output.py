"""A step's results on their way to the host."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.errors import Failure
from omnirun.request.result import Samples, TokenLogprob
from omnirun.runner.sampling.logits import Logprobs
from omnirun.runner.sampling.prompt_logprobs import PromptScores
from omnirun.runner.transfer import Download

NO_TOKEN = Failure(
    "request",
    "no token could be sampled: every one was ruled out, or the logits were not finite. "
    "Check allowed_token_ids, bad_words, min_tokens and the grammar against each other, and any prompt_embeds.",
)
NO_SCORE = Failure("request", "the prompt's logits were not finite. Check steer, prompt_embeds and model.dtype.")


class Draw(NamedTuple):
    """One token for each of some requests. A step has more than one draw only where drafts were accepted."""

    keys: list[int]
    tokens: Tensor  # [keys, codes]; the first code is -1 where no token could be sampled
    logprob_counts: dict[int, int]  # the keys that have a row in `logprobs`, and how many of the best they want
    logprobs: Logprobs | None
    errors: dict[int, Failure]


class PendingAudio(NamedTuple):
    """Samples on the device. The last `unconfirmed` are dropped if this step fails or draws a stop token."""

    samples: Tensor
    unconfirmed: int = 0
    is_stop: Callable[[list[int]], bool] = lambda codes: False


@attrs.frozen(kw_only=True, repr=False)
class ModelRunnerOutput:
    """A step's results on the host. Each field is by request key, and has no entry for a request that got nothing."""

    sampled: dict[int, list[list[int]]]  # each token's codes; no token for a request with max_tokens=0
    logprobs: dict[int, list[list[TokenLogprob]]]  # a list for each token
    prompt_logprobs: dict[int, list[list[TokenLogprob] | None]] = attrs.Factory(dict)  # for the next prompt tokens
    pooler_output: dict[int, dict[str, Tensor]]  # a row for each position fed, or one if the export is reduced
    audio: dict[int, Samples]  # exactly the samples that follow those of earlier steps
    errors: dict[int, Failure]


class AsyncModelRunnerOutput:
    """Starts the copies to the host at once. Only `get_output` waits for them."""

    def __init__(
        self,
        device: torch.device,
        pooler_output: dict[int, dict[str, Tensor]],
        audio: dict[int, PendingAudio],
        draws: Sequence[Draw] = (),
        prefill_only_keys: Sequence[int] = (),
        scores: Sequence[PromptScores] = (),
    ) -> None:
        self.audio_keys = list(audio)
        self._pooler_output = pooler_output
        self._audio = audio
        self._draws = draws
        self._prefill_only_keys = prefill_only_keys
        self._scores = scores
        drawn = (x for draw in draws for x in (draw.tokens, *(draw.logprobs or ())))
        scored = (x for piece in scores for x in piece.logprobs or ())
        exported = (x for tensors in pooler_output.values() for x in tensors.values())
        samples = (pending.samples for pending in audio.values())
        self._download = Download((*drawn, *scored, *exported, *samples), device)

    @property
    def ready(self) -> bool:
        return self._download.ready

    def get_output(self) -> ModelRunnerOutput:
        host = self._download.wait()
        sampled: dict[int, list[list[int]]] = {key: [] for key in self._prefill_only_keys}
        logprobs = defaultdict(list)
        errors = {}
        for draw in self._draws:
            for key, codes in zip(draw.keys, host(draw.tokens).tolist(), strict=True):
                tokens = sampled.setdefault(key, [])
                if key in draw.errors or codes[0] < 0:
                    errors[key] = draw.errors.get(key, NO_TOKEN)
                else:
                    tokens.append(codes)
            if draw.logprobs:
                entries = _logprob_entries(draw.logprobs, draw.logprob_counts.values(), host)
                for key, entry in zip(draw.logprob_counts, entries, strict=True):
                    logprobs[key].append(entry)

        prompt_logprobs: defaultdict[int, list[list[TokenLogprob] | None]] = defaultdict(list)
        for piece in self._scores:
            if piece.logprobs and host(piece.logprobs.values).isnan().any():
                errors[piece.key] = NO_SCORE
            else:
                prompt_logprobs[piece.key] += _prompt_entries(piece, host)

        audio = {}
        for key, pending in self._audio.items():
            samples = host(pending.samples).numpy()
            if pending.unconfirmed and (key in errors or pending.is_stop(sampled[key][-1])):
                samples = samples[: -pending.unconfirmed]
            audio[key] = samples
        exports = {key: {name: host(x) for name, x in own.items()} for key, own in self._pooler_output.items()}
        return ModelRunnerOutput(
            sampled=sampled,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            pooler_output=exports,
            audio=audio,
            errors=errors,
        )


def _logprob_entries(
    logprobs: Logprobs, counts: Iterable[int], host: Callable[[Tensor], Tensor]
) -> Iterator[list[TokenLogprob]]:
    """For each row: its own token's logprob, then those of the `count` best tokens that are possible."""
    arrays = [host(x).numpy() for x in logprobs]
    for row, count in enumerate(counts):
        columns = zip(*(x[row, : 1 + count].tolist() for x in arrays), strict=True)
        yield [TokenLogprob(token_id=i, logprob=x, rank=rank) for i, x, rank in columns if x > -torch.inf]


def _prompt_entries(piece: PromptScores, host: Callable[[Tensor], Tensor]) -> list[list[TokenLogprob] | None]:
    if piece.logprobs is None:
        return [None]
    num_rows, num_columns = piece.logprobs.values.shape
    entries = _logprob_entries(piece.logprobs, [num_columns - 1] * num_rows, host)
    return [entry if is_token else None for entry, is_token in zip(entries, piece.is_token, strict=True)]
