"""Reads the tensors that come with a request, whether given directly or serialized for JSON."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from omnirun.errors import RequestError
from omnirun.system.checking import Count, conform

_PAYLOAD_KEYS = ({"data", "shape", "dtype"}, {"tensor_data", "tensor_shape", "tensor_dtype"})


class _Payload(msgspec.Struct, forbid_unknown_fields=True):
    data: bytes  # row-major and little-endian; base64 in JSON
    shape: list[Count]
    dtype: str


def to_tensor(name: str, value: object) -> Tensor:
    """Copies a tensor, an array, nested lists or a serialized tensor into a contiguous CPU tensor."""
    if isinstance(value, Mapping):
        return _deserialize(name, value)
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(
            f"{name} is not a tensor. Give a tensor, an array, rows of equal length, or {{data, shape, dtype}}."
        ) from None


def raw_bytes(tensor: Tensor) -> bytes:
    return tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def flatten_information(values: object, prefix: str = "") -> dict[str, Any]:
    """Flattens `additional_information` into tensors, lists and scalars under dotted keys. None values are dropped."""
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise RequestError("additional_information must be a mapping with string keys.")
    if not prefix and values.keys() == {"entries"}:  # vLLM-Omni's wire form
        return flatten_information(values["entries"])
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"additional_information.{prefix}{key}"
        if isinstance(value, Mapping):
            value = {field: item for field, item in value.items() if item is not None}
            if value.keys() in ({"list_data"}, {"scalar_data"}):
                [value] = value.values()
            elif "tensor_data" in value or value.keys() in _PAYLOAD_KEYS:
                value = _deserialize(name, value)
            else:
                flat |= flatten_information(value, f"{prefix}{key}.")
                continue
        if isinstance(value, Tensor | np.ndarray):
            flat[prefix + key] = to_tensor(name, value)
        elif value is not None:
            try:
                flat[prefix + key] = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=np.generic.item)
            except (TypeError, RecursionError):
                raise RequestError(f"{name} must be a tensor, a scalar or a list of scalars.") from None
    return flat


def digest(information: Mapping[str, Any]) -> bytes:
    """Returns a hash of flattened information that covers each tensor's contents, or no bytes if there is none."""
    if not information:
        return b""
    described = []
    for key, value in sorted(information.items()):
        if isinstance(value, Tensor):
            content_hash = hashlib.sha256(raw_bytes(value)).digest()
            described.append((key, (value.dtype, value.shape, content_hash)))
        else:
            described.append((key, value))
    return hashlib.sha256(ascii(described).encode()).digest()


def _deserialize(name: str, fields: Mapping[str, Any]) -> Tensor:
    unprefixed = {str(key).removeprefix("tensor_"): value for key, value in fields.items()}
    try:
        payload = conform(name, unprefixed, _Payload)
    except ValueError as error:
        raise RequestError(str(error)) from None
    dtype = vars(torch).get(payload.dtype.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith("torch.q"):  # a quantized tensor is not just bytes
        raise RequestError(f"{name} has an unknown dtype. Use a name from torch, such as float32 or bfloat16.")
    size = math.prod(payload.shape) * dtype.itemsize
    if len(payload.data) != size:
        raise RequestError(f"{name} has {len(payload.data)} bytes, but {payload.shape} of {dtype} takes {size}.")
    flat = torch.frombuffer(bytearray(payload.data), dtype=dtype) if size else torch.empty(0, dtype=dtype)
    try:
        return flat.view(payload.shape)
    except RuntimeError:
        raise RequestError(f"{name} has a shape that no tensor can have.") from None
