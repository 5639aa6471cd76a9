"""Our versions of the mixers that keep a state: the gated delta rule, the short convolution and Mamba 2.

Each takes over the weights and projections of transformers' module, under their names, and does the rest with the
ops of kernels/recurrent.py. The survey then checks it against the module that it has replaced.
"""

import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirun.kernels.norm import rms_norm
from omnirun.models.layers.recurrent import StateShape
from omnirun.models.loading.backend import Backend


class Mixer(nn.Module):
    suffixes: ClassVar[tuple[str, ...]]  # of the names of the classes that it can replace
    parts: ClassVar[set[str]]  # what such a module must have
    omnirun_port: Any

    def __init__(self, original: nn.Module, backend: Backend) -> None:
        super().__init__()
        vars(self).update(vars(original))
        self._convolve_rows = backend.kernels.convolve_rows
        self._scan_rows = backend.kernels.scan
        [conv] = (child for child in original.children() if isinstance(child, nn.Conv1d))
        self.state_shape = StateShape((conv.kernel_size[0] - 1, conv.in_channels), backend.dtype, self._matrices())
        self._conv_weight, self._conv_bias = _as_taps(conv)
        if backend.weight_places:
            backend.weight_places.after_update(functools.partial(self._renew_taps, conv))

    @classmethod
    def replaces(cls, module: nn.Module) -> bool:
        has_parts = cls.parts <= {*vars(module), *dict(module.named_children())}
        has_silu = vars(module).get("activation", "silu") in ("silu", "swish")
        return type(module).__name__.endswith(cls.suffixes) and has_parts and has_silu

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """[rows, 1, width] -> [rows, 1, width]"""
        return self._mix(hidden_states[:, 0])[:, None]

    def _mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _matrices(self) -> tuple[int, ...]:
        return (0,)

    def _renew_taps(self, conv: nn.Conv1d) -> None:
        weight, bias = _as_taps(conv)
        self._conv_weight.copy_(weight)
        self._conv_bias.copy_(bias)

    def _convolve(self, x: Tensor, *, silu: bool) -> Tensor:
        """[rows, channels] -> the same in float32."""
        state, route, groups = self.omnirun_port.recurrence
        x = x.to(state.tails.dtype).contiguous()
        return self._convolve_rows(x, self._conv_weight, self._conv_bias, silu, state.tails, route, groups)

    def _scan(self, *inputs: Tensor, delta: bool) -> Tensor:
        state, route, groups = self.omnirun_port.recurrence
        return self._scan_rows(*(x.contiguous() for x in inputs), delta, state.matrices, route, groups)


class ShortConv(Mixer):
    """LFM2's: a convolution between two gates."""

    suffixes = ("ShortConv",)
    parts: ClassVar = {"in_proj", "conv", "out_proj"}
    in_proj: nn.Module
    out_proj: nn.Module

    def _mix(self, x: Tensor) -> Tensor:
        in_gate, out_gate, values = self.in_proj(x).chunk(3, 1)
        y = out_gate * self._convolve(in_gate * values, silu=False)
        output: Tensor = self.out_proj(y.to(x.dtype))
        return output


class GatedDeltaNet(Mixer):
    """Qwen3.5's. Its subclasses lay the same projections out in other ways."""

    suffixes = ("GatedDeltaNet",)
    parts: ClassVar = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "norm", "out_proj"}
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_b: nn.Module
    in_proj_a: nn.Module
    norm: nn.Module
    out_proj: nn.Module
    A_log: Tensor
    dt_bias: Tensor
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int

    def _matrices(self) -> tuple[int, ...]:
        return self.num_v_heads, self.head_k_dim, self.head_v_dim

    def _mix(self, x: Tensor) -> Tensor:
        qkv, gates, rates, steps = self._project(x)
        qkv = self._convolve(qkv, silu=True)
        key_width = self.num_k_heads * self.head_k_dim
        qk = qkv[:, : 2 * key_width].unflatten(1, (2, self.num_k_heads, self.head_k_dim))
        qk = qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6)
        values = qkv[:, 2 * key_width :].unflatten(1, (self.num_v_heads, self.head_v_dim))
        log_decays = -self.A_log.float().exp() * F.softplus(steps.float() + self.dt_bias)
        y = self._scan(qk[:, 0] * self.head_k_dim**-0.5, qk[:, 1], values, log_decays, rates, delta=True)
        return self._finish(y, gates.reshape(y.shape))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The joined queries, keys and values, the output's gates, and each head's float32 rate and time step."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x).float().sigmoid(), self.in_proj_a(x)

    def _finish(self, y: Tensor, gates: Tensor) -> Tensor:
        """Both are [rows, heads, value_dim]."""
        output: Tensor = self.out_proj(_gated_norm(self.norm, y, gates))
        return output


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose projections are grouped by key head."""

    parts: ClassVar = {"in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj"}
    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        value_width = self.num_v_heads // self.num_k_heads * self.head_v_dim
        widths = [self.head_k_dim, self.head_k_dim, value_width, value_width]
        *qkv, gates = self.in_proj_qkvz(x).unflatten(1, (self.num_k_heads, -1)).split(widths, 2)
        rates, steps = self.in_proj_ba(x).unflatten(1, (self.num_k_heads, -1)).chunk(2, 2)
        joined = torch.cat([part.flatten(1) for part in qkv], 1)
        return joined, gates, rates.flatten(1).float().sigmoid(), steps.flatten(1)


class SeparateDeltaNet(GatedDeltaNet):
    """OLMo Hybrid's, with a projection for each input, and rates that may reach 2."""

    parts: ClassVar = {"q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj", "conv1d", "allow_neg_eigval"}
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    g_proj: nn.Module
    b_proj: nn.Module
    a_proj: nn.Module
    o_norm: nn.Module
    o_proj: nn.Module
    allow_neg_eigval: bool

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], 1)
        rates = self.b_proj(x).float().sigmoid()
        return qkv, self.g_proj(x), 2 * rates if self.allow_neg_eigval else rates, self.a_proj(x)

    def _finish(self, y: Tensor, gates: Tensor) -> Tensor:
        output: Tensor = self.o_proj(_gated_norm(self.o_norm, y, gates))
        return output


class Mamba2(Mixer):
    """Its C is the scan's queries, its B the keys, and its time steps the rates."""

    suffixes = "Mixer", "MambaLayer"
    parts: ClassVar = {"in_proj", "conv1d", "out_proj", "n_groups", "time_step_limit"}
    in_proj: nn.Module
    norm: nn.Module
    out_proj: nn.Module
    A_log: Tensor
    D: Tensor
    dt_bias: Tensor
    num_heads: int
    head_dim: int
    n_groups: int
    ssm_state_size: int
    time_step_limit: tuple[float, float]

    def _matrices(self) -> tuple[int, ...]:
        return self.num_heads, self.ssm_state_size, self.head_dim

    def _mix(self, x: Tensor) -> Tensor:
        width = self.num_heads * self.head_dim
        key_width = self.n_groups * self.ssm_state_size
        gates, mixed, steps = self._project(x).split([width, width + 2 * key_width, self.num_heads], 1)
        mixed = self._convolve(mixed, silu=True)
        values = mixed[:, :width].unflatten(1, (self.num_heads, self.head_dim))
        keys, queries = mixed[:, width:].unflatten(1, (2, self.n_groups, self.ssm_state_size)).unbind(1)
        steps = F.softplus(steps.float() + self.dt_bias).clamp(*self.time_step_limit)
        y = self._scan(queries, keys, values, -self.A_log.float().exp() * steps, steps, delta=False)
        y = (y + self.D[:, None] * values).flatten(1)
        output: Tensor = self.out_proj(self._gate(y[:, None], gates[:, None]).to(x.dtype)[:, 0])
        return output

    def _project(self, x: Tensor) -> Tensor:
        projected: Tensor = self.in_proj(x)
        return projected

    def _gate(self, y: Tensor, gates: Tensor) -> Tensor:
        """Both are [rows, 1, heads * head_dim]."""
        normed: Tensor = self.norm(y, gates)
        return normed


class ScaledMamba2(Mamba2):
    """Falcon-H1's, which scales its projection, and may have no norm."""

    parts: ClassVar = {*Mamba2.parts, "ssm_in_multiplier", "mamba_rms_norm"}
    mup_vector: Tensor
    ssm_in_multiplier: float
    mamba_rms_norm: bool

    def _project(self, x: Tensor) -> Tensor:
        return super()._project(x * self.ssm_in_multiplier) * self.mup_vector.flatten()

    def _gate(self, y: Tensor, gates: Tensor) -> Tensor:
        return super()._gate(y, gates) if self.mamba_rms_norm else y * F.silu(gates)


def _as_taps(conv: nn.Conv1d) -> tuple[Tensor, Tensor]:
    """Its weight [taps, channels] and its bias [channels], as `convolve_rows` takes them."""
    weight = conv.weight[:, 0].T.float().contiguous()
    return weight, torch.zeros_like(weight[0]) if conv.bias is None else conv.bias.to(torch.float32, copy=True)


def _gated_norm(norm: Any, y: Tensor, gates: Tensor) -> Tensor:
    """[rows, heads, value_dim] -> [rows, heads * value_dim]. Its own forward makes a module, which no build can."""
    activation = torch.sigmoid if norm.activation == "sigmoid" else F.silu
    gated = rms_norm(y, norm.weight, norm.variance_epsilon) * activation(gates.float())
    return gated.flatten(1).to(gates.dtype)


_MIXERS = ShortConv, GatedDeltaNet, InterleavedDeltaNet, SeparateDeltaNet, ScaledMamba2, Mamba2


def find_mixer(layer: nn.Module) -> tuple[str, type[Mixer]] | None:
    """The name of the layer's mixer, and the class that can replace it. None if it has no such mixer."""
    found = ((name, cls) for name, module in layer.named_modules() for cls in _MIXERS if cls.replaces(module))
    return next(found, None)


def find_unknown_mixer(layer: nn.Module) -> str | None:
    """The class of a module that convolves over positions, and that none of ours can replace."""
    name, _ = find_mixer(layer) or (None, None)
    for own_name, module in layer.named_modules():
        convolves = any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in module.children())
        if convolves and own_name != name:
            return type(module).__name__
    return None


def replace_mixers(layers: nn.ModuleList, backend: Backend) -> dict[int, StateShape]:
    """Returns the shape of each one's state, by its layer."""
    shapes = {}
    for index, layer in enumerate(layers):
        if found := find_mixer(layer):
            name, cls = found
            mixer = cls(layer.get_submodule(name), backend)
            layer.set_submodule(name, mixer)
            shapes[index] = mixer.state_shape
    return shapes
