"""The second half of a decoder's layer: one MLP, or a mixture of gated ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels import MixtureShape, Op
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import is_packed
from omnirun.kernels.products import project
from omnirun.kernels.quantized import PANEL
from omnirun.models.loading.places import Source
from omnirun.models.loading.reader import Reader
from omnirun.system.checking import Count, Positive


@attrs.frozen(kw_only=True)
class MixtureSpec:
    """The settings of a mixture of experts, under the names that they have in a Hugging Face config.json."""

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


class GeluMLP(NamedTuple):
    """An MLP without a gate."""

    up: Linear
    down: Linear
    tanh: bool  # whether GELU is approximated by tanh


class Mixture(NamedTuple):
    router: Linear
    gate_up: Tensor  # the weights of all experts, as `mix` in kernels/experts.py takes them
    down: Tensor
    inner: int  # an expert's intermediate size
    top_k: int  # the number of experts that each row uses
    normalize: bool  # whether the routing weights of those experts are scaled to add up to one
    mix: Op  # the kernel that routes the rows and runs the experts
    shared: tuple[MLP, Linear] | None  # an expert that every row uses, and its gate


def run_mlp(x: Tensor, mlp: MLP | GeluMLP | Mixture) -> Tensor:
    """[rows, width] -> [rows, width]"""
    if isinstance(mlp, MLP):
        return linear(project(x, mlp.gate_up, gated=True), mlp.down)
    if isinstance(mlp, GeluMLP):
        return linear(F.gelu(linear(x, mlp.up), approximate="tanh" if mlp.tanh else "none"), mlp.down)
    router_logits = linear(x, mlp.router)  # [rows, experts]
    routed = mlp.mix(x, router_logits, mlp.gate_up, mlp.down, mlp.inner, mlp.top_k, mlp.normalize)
    if mlp.shared is None:
        return routed
    shared_expert, shared_gate = mlp.shared
    return routed + linear(x, shared_gate).sigmoid() * run_mlp(x, shared_expert)


def load_mlp(reader: Reader, width: int, inner: int, *, bias: bool = False, scale: Tensor | None = None) -> MLP:
    return MLP(
        gate_up=reader.joined({"gate_proj": inner, "up_proj": inner}, width, bias=bias, may_be_int4=True),
        down=reader.joined({"down_proj": width}, inner, bias=bias, scale=scale, may_be_int4=True),
    )


def load_gelu_mlp(reader: Reader, width: int, inner: int, *, bias: bool, scale: Tensor | None, tanh: bool) -> GeluMLP:
    return GeluMLP(
        up=reader.joined({"fc1": inner}, width, bias=bias, may_be_int4=True),
        down=reader.joined({"fc2": width}, inner, bias=bias, scale=scale, may_be_int4=True),
        tanh=tanh,
    )


def stack_experts(
    reader: Reader, name: str, shape: tuple[int, ...], read: Callable[[], Tensor], sources: Sequence[Source]
) -> Tensor:
    """One matrix of each expert, as kernels/experts.py takes them. `shape` is (experts, outputs, inputs).

    Each of `sources` is a tensor of that shape, or a piece of one expert's matrix. Its first row counts no padding.
    """
    count, outputs, inputs = shape
    padding = -outputs % PANEL  # so that no panel holds outputs of two experts

    def as_one_matrix(weights: Tensor) -> Tensor:
        return F.pad(weights.reshape(shape), (0, 0, 0, padding)).flatten(0, 1)

    def padded(source: Source) -> Source:
        if source.shape == shape:
            return source._replace(arrange=as_one_matrix)
        return source._replace(first_row=source.first_row + source.first_row // outputs * padding)

    matrix_shape = count * (outputs + padding), inputs
    layer = reader.layer(name, matrix_shape, lambda: as_one_matrix(read()), may_be_int4=True)
    dim = 1 if is_packed(layer.weight) else 0
    stacked = torch.unflatten(layer.weight, dim, (count, -1))
    reader.places.note_matrix(stacked, matrix_shape, list(map(padded, sources)), experts_dim=dim)
    return stacked


def load_mixture(spec: MixtureSpec, reader: Reader, width: int, *, shares: bool) -> Mixture:
    """Load one layer's router and experts, and with `shares` its shared expert too."""
    count = spec.num_experts or spec.num_local_experts
    top_k = spec.num_experts_per_tok
    inner = spec.moe_intermediate_size
    has_dense_layers = spec.decoder_sparse_step != 1 or bool(spec.mlp_only_layers)
    if not (count and top_k and inner and top_k <= count) or has_dense_layers:
        raise ConfigError(
            "config.json must give num_experts, num_experts_per_tok and moe_intermediate_size, for every layer. "
            "omnirun cannot run dense layers among the mixtures."
        )

    def stacked(fused: str, outputs: dict[str, int], inputs: int) -> Tensor:
        """One matrix of all experts. It is stored as one `fused` tensor, or as each one's `outputs`."""
        rows = sum(outputs.values())
        sources = [Source(f"{reader.prefix}experts.{fused}", (count, rows, inputs))]
        first_row = 0
        for expert in range(count):
            for name, size in outputs.items():
                sources.append(Source(f"{reader.prefix}experts.{expert}.{name}.weight", (size, inputs), first_row))
                first_row += size
        if f"{reader.prefix}experts.{fused}" in reader.weights:  # as transformers holds them in memory
            pieces = [reader.deferred(f"experts.{fused}", count, rows, inputs)]
        else:
            pieces = []
            for expert in range(count):
                for name, size in outputs.items():
                    pieces.append(reader.deferred(f"experts.{expert}.{name}.weight", size, inputs))
        return stack_experts(
            reader, fused, (count, rows, inputs), lambda: torch.cat([read() for read in pieces]), sources
        )

    # The gates are never quantized, because rounding would change which experts are chosen.
    unquantized = reader.with_backend(quantizer=None)
    shared = None
    if shares:
        shared_expert = load_mlp(reader / "shared_expert", width, spec.shared_expert_intermediate_size or 0)
        shared_gate = (unquantized / "shared_expert_gate").linear(1, width)
        shared = (shared_expert, shared_gate)
    return Mixture(
        router=(unquantized / "gate").linear(count, width),
        gate_up=stacked("gate_up_proj", {"gate_proj": inner, "up_proj": inner}, width),
        down=stacked("down_proj", {"down_proj": width}, inner),
        inner=inner,
        top_k=top_k,
        normalize=spec.norm_topk_prob,
        mix=reader.backend.kernels.mix(MixtureShape(width, inner, reader.backend.dtype)),
        shared=shared,
    )
