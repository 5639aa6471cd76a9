"""The flow: an MLP whose norms the talker's hidden state modulates, and which carries noise to a latent."""

from typing import NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.norm import normalize
from omnirun.models.families.pocket_tts.spec import FlowSpec, PocketSpec
from omnirun.models.layers.decoder_layer import load_norm
from omnirun.models.loading.reader import Reader


class Block(NamedTuple):
    norm: Tensor
    first: Linear
    second: Linear


@attrs.frozen(kw_only=True, eq=False)
class PocketFlow:
    """The Flow. Its signals are float32, whatever its matrices are."""

    condition: Linear
    times: tuple[Tensor, ...]  # [width] for each Euler step: the embedding of its start and its end
    modulation: Linear  # each block's shift, scale and gate, and then the shift and the scale of the output
    input: Linear
    blocks: tuple[Block, ...]
    output: Linear
    gives_velocity: bool  # a drifting head gives the latent itself
    eps: float
    mean: Tensor  # [latent_dim]; with `deviation`, it leads from the flow's normalized latents to the codec's
    deviation: Tensor

    def __call__(self, hidden: Tensor, noise: Tensor, /) -> Tensor:
        condition = linear(hidden.float(), self.condition)
        latents = noise
        for time in self.times:
            output = self._run(latents, condition + time)
            latents = latents + output / len(self.times) if self.gives_velocity else output
        return latents * self.deviation + self.mean

    def _run(self, latents: Tensor, condition: Tensor) -> Tensor:
        width = self.condition.outputs
        modulations = linear(F.silu(condition), self.modulation).split(width, 1)
        x = linear(latents, self.input)  # [batch, width]
        for index, block in enumerate(self.blocks):
            shift, scale, gate = modulations[3 * index : 3 * index + 3]
            modulated = normalize(x, block.norm, self.eps) * (1 + scale) + shift
            x = x + gate * linear(F.silu(linear(modulated, block.first)), block.second)
        shift, scale = modulations[-2:]
        return linear(F.layer_norm(x, (width,), eps=self.eps) * (1 + scale) + shift, self.output)


def load_flow(spec: PocketSpec, reader: Reader, num_steps: int, mean: Tensor, deviation: Tensor) -> PocketFlow:
    flow = spec.flow_head_config
    width = flow.hidden_size
    backend = reader.backend
    # The matrices on either side of a latent are small, and their rounding would go straight into it.
    exact = reader.with_backend(dtype=torch.float32, quantizer=None)
    reader = reader.with_backend(dtype=torch.float32, matrix_dtype=backend.dtype)
    layers = [f"layers.{index}" for index in range(flow.num_hidden_layers)]

    def block(layer: Reader) -> Block:
        return Block(
            norm=load_norm(layer / "norm", width, layer_norm=True),
            first=(layer / "fc1").linear(width, width, bias=True),
            second=(layer / "fc2").linear(width, width, bias=True),
        )

    gives_velocity = flow.flow_type == "lsd"
    if gives_velocity:
        edges = torch.arange(num_steps + 1, device=backend.device) / num_steps
        starts = _embed_times(flow, exact / "timestep_embeddings.0", edges[:-1])
        ends = _embed_times(flow, exact / "timestep_embeddings.1", edges[1:])
        times = (starts + ends) / 2
    else:
        times = mean.new_zeros(1, width)
    modulations = {f"{layer}.adaln_proj": 3 * width for layer in layers} | {"final_layer.adaln_proj": 2 * width}
    return PocketFlow(
        condition=(reader / "cond_proj").linear(width, spec.hidden_size, bias=True),
        times=tuple(time.clone() for time in times),
        modulation=reader.joined(modulations, width, bias=True),
        input=(exact / "input_proj").linear(width, spec.latent_dim, bias=True),
        blocks=tuple(block(reader / layer) for layer in layers),
        output=(exact / "final_layer.proj").linear(spec.latent_dim, width, bias=True),
        gives_velocity=gives_velocity,
        eps=flow.layer_norm_eps,
        mean=mean,
        deviation=deviation,
    )


def _embed_times(flow: FlowSpec, reader: Reader, times: Tensor) -> Tensor:
    """[steps] -> [steps, width]"""
    width = flow.hidden_size
    size = flow.frequency_embedding_size
    angles = times[:, None] * reader.tensor("freqs", size // 2)
    x = torch.cat([angles.cos(), angles.sin()], 1)
    x = F.silu(F.linear(x, reader.tensor("fc1.weight", width, size), reader.tensor("fc1.bias", width)))
    x = F.linear(x, reader.tensor("fc2.weight", width, width), reader.tensor("fc2.bias", width))
    return x * reader.tensor("norm.weight", width) * torch.rsqrt(x.var(1, keepdim=True) + flow.rms_norm_eps)
