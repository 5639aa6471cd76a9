"""Completes a continuous frame: the model's flow turns seeded noise and the talker's hidden state into a latent."""

import math

import torch
from torch import Tensor

from omnirun.config.parts import DrawConfig
from omnirun.errors import ConfigError
from omnirun.kernels.draw import normal_noise
from omnirun.models.api import LatentLayout
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext


class FlowHead:
    """The default MTPHead of a talker that has a LatentLayout. It runs the model's Flow.

    The noise depends only on the request's seed and the position. Its variance is the request's temperature.
    """

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        speech = context.model.speech
        if speech is None or speech.flow is None or not isinstance(speech.layout, LatentLayout):
            raise ConfigError("this model has no flow to make latents with. Give a head in runner.mtp_head._target_.")
        self._flow = speech.flow
        self._layout = speech.layout
        self._greedy_below = config.greedy_below
        self._channels = torch.arange(speech.layout.latent_dim, device=context.device)
        self._deviations = torch.zeros(context.num_slots, dtype=torch.float32, device=context.device)
        self._seeds = torch.zeros(context.num_slots, dtype=torch.int64, device=context.device)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        temperature = request.sampling.draw.temperature
        self._deviations[slot].fill_(math.sqrt(temperature) if temperature >= self._greedy_below else 0.0)
        self._seeds[slot].fill_(request.sampling.seed)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """A latent that is not finite gets the token -1, which fails its request."""
        counters = positions[:, None] * len(self._channels) + self._channels  # [batch, latent_dim]
        noise = normal_noise(self._seeds[slots], counters) * self._deviations[slots, None]
        latents = self._flow(hidden, noise)
        is_finite = latents.isfinite()
        return self._layout.pack(first.where(is_finite.all(1), -1), latents.where(is_finite, 0))
