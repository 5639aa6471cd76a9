"""Builds a transformers model whose matrices are omnirun's: quantized, packed and cached as the engine is set to."""

import copy
import functools
import inspect
import re
import threading
import types
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from omnirun.errors import ConfigError
from omnirun.kernels import Op
from omnirun.kernels.experts import multiply_packed
from omnirun.kernels.linear import Linear, linear
from omnirun.models.families.generic.layers import ATTENTION
from omnirun.models.layers.mlp import stack_experts
from omnirun.models.loading.places import Source
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.tensor_file import claiming, storage_key
from omnirun.models.loading.weights import REPAIR, FileWeights
from omnirun.system.quiet import quiet_transformers

# Takes a tensor's name in the model's state dict, and its shape. Returns it on the host, in any dtype.
TensorSource = Callable[[str, tuple[int, ...]], Tensor]

# The causal masks of older checkpoints, a head beside a base model, and the value head of reinforcement learning.
_UNUSED = re.compile(r"\.masked_bias$|\.attn\.bias$|^(lm_head|embed_out|v_head)\.")
_TANH_GELUS = ACT2CLS["gelu_new"], ACT2CLS["gelu_pytorch_tanh"]  # GPT-2's and Gemma's, which are one function


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`."""

    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer = layer
        self._without_bias = layer._replace(bias=None)
        self.weight = _no_weight(dtype, layer.weight.device)  # some models ask it for their dtype

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self._without_bias)
        return y if self.layer.bias is None else y.add_(self.layer.bias)


class PackedExperts(nn.Module):
    """Takes the place of transformers' experts, with the CPU kernels. The model's own router chooses among them."""

    def __init__(self, up: Tensor, down: Tensor, up_outputs: int, activation: Op) -> None:
        super().__init__()
        self._up = up  # with the gate, if they have one
        self._down = down
        self._up_outputs = up_outputs
        self._activation = activation  # the family's: [pairs, up_outputs] -> the same, or half of those with a gate

    def forward(self, x: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
        """`x` and the result are [rows, width], and the others are [rows, top_k]."""
        width = x.shape[1]
        top_k = chosen.shape[1]
        experts = chosen.flatten().long()  # [pairs]
        y = multiply_packed(x.repeat_interleave(top_k, 0), self._up, experts, self._up_outputs)
        y = multiply_packed(self._activation(y), self._down, experts, width)
        return (y.view(-1, top_k, width) * routing_weights[..., None]).sum(1).to(x.dtype)


class Activation(nn.Module):
    def __init__(self, function: Op) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


@functools.cache  # A compiled call passes each of a layer's tensors, so all its matrices share this one.
def _no_weight(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def is_stock(module: nn.Module) -> bool:
    """Whether its class is a library's, and not a user's."""
    return type(module).__module__.partition(".")[0] in ("transformers", "torch", "omnirun")


def empty_model(cls: type[PreTrainedModel], config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters take no memory. Its buffers, such as the rotary frequencies, have their values."""
    thread = threading.current_thread()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.current_thread() is not thread or parameter.is_meta:  # the hook is the whole process's
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(on_meta), quiet_transformers(), torch.random.fork_rng(devices=[]):
        model: PreTrainedModel = cls._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=ATTENTION)
    model.eval()
    return model


def read_tensors(
    cls: type[PreTrainedModel], config: PretrainedConfig, files: FileWeights, name: str
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The checkpoint's tensors under the names that `cls` has for them, and those names by the stored ones.

    transformers does the renaming, since it knows each family's older layouts. It would also cast all tensors to
    one dtype, and Qwen3.5 stores a few in float32. So they all claim to have that dtype, and stay exact and unread.
    """
    stored = {key: files.take(key, shape) for key, shape in files.shapes().items()}
    stored_names = {storage_key(x): key for key, x in stored.items()}
    dtypes = [x.dtype for key, x in stored.items() if key.endswith("weight")]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool) if dtypes else torch.float32
    # It would log its report on the weights, which becomes an error below.
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        loaded: Any = cls.from_pretrained(
            None,
            config=copy.deepcopy(config),
            state_dict={key: claiming(x, dtype) for key, x in stored.items()},
            dtype=dtype,
            attn_implementation=ATTENTION,
            ignore_mismatched_sizes=True,  # they are in the report
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"'{name}' lacks the tensor {missing[0]}, which its config.json calls for. {REPAIR}")
    misfits = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    misfits += [key for key in report["unexpected_keys"] if not _UNUSED.search(key)]
    if misfits:
        raise ConfigError(
            f"'{name}' holds {len(misfits)} tensors that its config.json does not call for in that shape, such as "
            f"{min(misfits)}. Use the config that was saved with these weights."
        )
    tensors = {key: claiming(x, None) for key, x in model.state_dict().items()}
    new_names: dict[str, str] = {}
    for key, tensor in tensors.items():
        new_names.setdefault(stored_names.get(storage_key(tensor), key), key)
    return tensors, new_names


def load_module(module: nn.Module, prefix: str, source: TensorSource, reader: Reader) -> nn.Module:
    """Give an empty module and all within it their weights. Returns the module that is to take its place."""
    # A router stays as it is. Rounding would change which experts are chosen, and some models read its weight.
    is_router = prefix.endswith(("gate.", "router."))
    if type(module) in (nn.Linear, Conv1D) and not is_router:
        return _packed(module, prefix, source, reader)
    if reader.backend.kernels.fuses and _is_plain_experts(module):
        return _packed_experts(module, prefix, source, reader)
    if type(module) in _TANH_GELUS:
        return Activation(reader.backend.kernels.gelu)
    stored_names = module.state_dict(keep_vars=True).keys()
    for name, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if name in stored_names:
            tensor = reader.keep(prefix + name, source(prefix + name, tuple(empty.shape)), empty.dtype)
            reader.places.note(prefix + name, tensor, may_widen=False)
        else:
            tensor = empty.to(reader.backend.device)
        setattr(module, name, nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor)
    for name, child in module.named_children():
        setattr(module, name, load_module(child, f"{prefix}{name}.", source, reader))
    return module


def freeze_rope(decoder: nn.Module, max_len: int, device: torch.device) -> None:
    """Fix the rotary frequencies at those of a sequence of `max_len`.

    With LongRoPE and dynamic scaling, transformers picks them anew for the longest sequence of each batch.
    """
    for module in decoder.modules():
        rope_type = vars(module).get("rope_type")
        if rope_type == "longrope":
            module(torch.zeros(1, device=device), torch.tensor([[max_len - 1]], device=device))
        if rope_type in ("longrope", "dynamic"):
            module.forward = types.MethodType(inspect.unwrap(type(module).forward), module)


def _packed(module: nn.Module, prefix: str, source: TensorSource, reader: Reader) -> PackedLinear:
    backend = reader.backend
    empty = dict(module.named_parameters())
    weight = source(f"{prefix}weight", tuple(empty["weight"].shape))
    if isinstance(module, Conv1D):  # GPT-2 stores [inputs, outputs]
        weight = weight.T
    outputs, inputs = weight.shape
    bias = None
    if "bias" in empty:
        bias = source(f"{prefix}bias", (outputs,)).to(backend.device, backend.dtype, copy=True)
        reader.places.note(f"{prefix}bias", bias)
    layer = attrs.evolve(reader, prefix=prefix).layer(
        "weight", (outputs, inputs), weight.contiguous, bias, may_be_int4=".mlp." in prefix
    )
    stored = Source(f"{prefix}weight", tuple(empty["weight"].shape))
    reader.places.note_matrix(
        layer.weight, (outputs, inputs), [stored._replace(arrange=Tensor.t) if isinstance(module, Conv1D) else stored]
    )
    return PackedLinear(layer, backend.dtype)


def _expert_matrices(module: nn.Module) -> tuple[str, str]:
    """Nemotron-H's experts have no gate."""
    return "gate_up_proj" if vars(module).get("has_gate", True) else "up_proj", "down_proj"


def _is_plain_experts(module: nn.Module) -> bool:
    """Whether it is MLPs and no more, behind the interface for experts that transformers 5 has."""
    is_plain = vars(module).get("is_transposed") is False and module.state_dict().keys() == {*_expert_matrices(module)}
    return is_plain and is_stock(module) and not vars(module).get("has_post_expert_norm")


def _packed_experts(module: Any, prefix: str, source: TensorSource, reader: Reader) -> PackedExperts:
    names = _expert_matrices(module)
    up_outputs = module.get_parameter(names[0]).shape[1]

    def take(name: str) -> Tensor:
        shape = tuple(module.get_parameter(name).shape)
        delattr(module, name)
        weights = source(prefix + name, shape)
        return stack_experts(
            attrs.evolve(reader, prefix=prefix), name, shape, lambda: weights, [Source(prefix + name, shape)]
        )

    up, down = map(take, names)
    load_module(module, prefix, source, reader)  # what is left of it is its activation
    return PackedExperts(up, down, up_outputs, module.act_fn if "up_proj" in names else module._apply_gate)
