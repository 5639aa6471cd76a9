"""A step's results on their way to the host."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.request.result import Samples, TokenLogprob
from omnirun.runner.sampling.logits import Logprobs
from omnirun.runner.transfer import Download

NO_TOKEN = (
    "no token could be sampled: every one was ruled out, or the logits were not finite. "
    "Check allowed_token_ids, bad_words, min_tokens and the grammar against each other, and any prompt_embeds."
)


class Draw(NamedTuple):
    """One token for each of some requests. A step has more than one only where drafts were accepted."""

    keys: list[int]
    tokens: Tensor  # [keys, codebooks]; codebook zero is -1 where no token could be sampled
    logprob_counts: dict[int, int]  # the keys that have a row in `logprobs`, and how many of the best they want
    logprobs: Logprobs | None
    errors: dict[int, str]


@attrs.frozen(kw_only=True, repr=False)
class ModelRunnerOutput:
    """All by request key."""

    sampled: dict[int, list[list[int]]]  # per token, its codes; no token where a prompt was only to be read
    logprobs: dict[int, list[list[TokenLogprob]]]  # per token
    pooler_output: dict[int, dict[str, Tensor]]  # per position fed, or per request where they were reduced
    audio: dict[int, Samples]  # per frame: the samples that follow those of earlier steps
    errors: dict[int, str]


class AsyncModelRunnerOutput:
    """Starts the copies at once. Only `get_output` waits for them."""

    def __init__(
        self,
        device: torch.device,
        pooler_output: dict[int, dict[str, Tensor]],
        audio: dict[int, Tensor],
        draws: Sequence[Draw] = (),
        prompts_read: Sequence[int] = (),
    ) -> None:
        self.audio_keys, self._prompts_read = list(audio), prompts_read
        self._draws, self._pooler_output, self._audio = draws, pooler_output, audio
        drawn = (x for draw in draws for x in (draw.tokens, *(draw.logprobs or ())))
        exported = (x for tensors in pooler_output.values() for x in tensors.values())
        self._download = Download((*drawn, *exported, *audio.values()), device)

    @property
    def ready(self) -> bool:
        return self._download.ready

    def get_output(self) -> ModelRunnerOutput:
        host = self._download.wait()
        sampled: dict[int, list[list[int]]] = {key: [] for key in self._prompts_read}
        logprobs, errors = defaultdict(list), {}
        for draw in self._draws:
            for key, codes in zip(draw.keys, host(draw.tokens).tolist(), strict=True):
                own = sampled.setdefault(key, [])
                if key in draw.errors or codes[0] < 0:
                    errors[key] = draw.errors.get(key, NO_TOKEN)
                else:
                    own.append(codes)
            ranking = [host(x) for x in draw.logprobs or ()]
            for row, (key, count) in enumerate(draw.logprob_counts.items()):
                columns = zip(*(x[row, : 1 + count].tolist() for x in ranking), strict=True)
                logprobs[key].append(
                    [TokenLogprob(token_id=i, logprob=x, rank=rank) for i, x, rank in columns if x > -torch.inf]
                )
        exports = {key: {name: host(x) for name, x in own.items()} for key, own in self._pooler_output.items()}
        audio = {key: host(samples).numpy() for key, samples in self._audio.items()}
        return ModelRunnerOutput(sampled=sampled, logprobs=logprobs, pooler_output=exports, audio=audio, errors=errors)
