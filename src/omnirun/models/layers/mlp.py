"""The second half of a decoder's layer: one gated MLP, or a mixture of them."""

from typing import NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.checking import Count, Positive
from omnirun.errors import ConfigError
from omnirun.kernels import MixtureShape, Op
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.quantized import PANEL
from omnirun.models.loading.weights import Reader


@attrs.frozen(kw_only=True)
class MixtureSpec:
    """A mixture's keys in a config.json."""

    num_experts: Count | None = None
    num_local_experts: Count | None = None  # transformers 5 saves it under this name
    num_experts_per_tok: Positive | None = None
    moe_intermediate_size: Positive | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None


class MLP(NamedTuple):
    gate_up: Linear
    down: Linear


class Mixture(NamedTuple):
    router: Linear
    gate_up: Tensor  # kernels/experts.py describes these five
    down: Tensor
    inner: int
    top_k: int
    normalize: bool
    mix: Op
    shared: tuple[MLP, Linear] | None  # an expert that every row uses, and its gate


def run_mlp(x: Tensor, mlp: MLP | Mixture) -> Tensor:
    if isinstance(mlp, MLP):
        gate, up = linear(x, mlp.gate_up).chunk(2, 1)
        return linear(F.silu(gate) * up, mlp.down)
    y = mlp.mix(x, linear(x, mlp.router), mlp.gate_up, mlp.down, mlp.inner, mlp.top_k, mlp.normalize)
    return y if mlp.shared is None else y + linear(x, mlp.shared[1]).sigmoid() * run_mlp(x, mlp.shared[0])


def load_mlp(reader: Reader, width: int, inner: int, *, bias: bool = False, scale: Tensor | None = None) -> MLP:
    return MLP(
        gate_up=reader.joined({"gate_proj": inner, "up_proj": inner}, width, bias=bias, tolerant=True),
        down=reader.joined({"down_proj": width}, inner, bias=bias, scale=scale, tolerant=True),
    )


def load_mixture(spec: MixtureSpec, reader: Reader, width: int, *, shares: bool) -> Mixture:
    count, top_k, inner = (
        spec.num_experts or spec.num_local_experts,
        spec.num_experts_per_tok,
        spec.moe_intermediate_size,
    )
    if not (count and top_k and inner and top_k <= count) or spec.decoder_sparse_step != 1 or spec.mlp_only_layers:
        raise ConfigError(
            "config.json must give num_experts, num_experts_per_tok and moe_intermediate_size, for every layer. "
            "omnirun cannot run dense layers among the mixtures."
        )

    def stacked(fused: str, outputs: dict[str, int], inputs: int) -> Tensor:
        rows = sum(outputs.values())
        padding = -rows % PANEL
        if f"{reader.prefix}experts.{fused}" in reader.weights:  # as transformers holds them in memory
            pieces = [reader.stored(f"experts.{fused}", count, rows, inputs)]
        else:
            names = [(f"experts.{i}.{name}.weight", size) for i in range(count) for name, size in outputs.items()]
            pieces = [reader.stored(name, size, inputs) for name, size in names]

        def stack() -> Tensor:
            return F.pad(torch.cat(pieces).view(count, rows, inputs), (0, 0, 0, padding)).flatten(0, 1)

        layer = reader.layer(fused, (count * (rows + padding), inputs), stack, tolerant=True)
        return torch.unflatten(layer.weight, 0, (count, -1))

    exact = attrs.evolve(reader, backend=attrs.evolve(reader.backend, quantizer=None))  # rounding would change routes
    shared = None
    if shares:
        expert = load_mlp(reader / "shared_expert", width, spec.shared_expert_intermediate_size or 0)
        shared = expert, (exact / "shared_expert_gate").linear(1, width)
    return Mixture(
        router=(exact / "gate").linear(count, width),
        gate_up=stacked("gate_up_proj", {"gate_proj": inner, "up_proj": inner}, width),
        down=stacked("down_proj", {"down_proj": width}, inner),
        inner=inner,
        top_k=top_k,
        normalize=spec.norm_topk_prob,
        mix=reader.backend.kernels.mix(MixtureShape(width, inner, reader.backend.dtype)),
        shared=shared,
    )
