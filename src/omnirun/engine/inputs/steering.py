"""A request's `steer` field, checked against the engine and added up."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import torch
from torch import Tensor

from omnirun.errors import RequestError
from omnirun.models.api import Model
from omnirun.request.payload import digest, to_tensor
from omnirun.request.prepared import Prompt, SteeringVectors
from omnirun.request.request import Request
from omnirun.system.checking import conform, unknown

_KEYS = "layer", "vector", "scale", "positions"
_PHASES = {"all": slice(0, 2), "prompt": slice(0, 1), "output": slice(1, 2)}


class _Settings(msgspec.Struct):
    """An entry without its vector."""

    layer: int
    scale: float = 1.0
    positions: Literal["all", "prompt", "output"] = "all"


def steering_vectors(request: Request, prompt: Prompt, model: Model, layers: tuple[int, ...]) -> SteeringVectors | None:
    """`layers` are those that the engine can steer. Raises RequestError."""
    entries = () if request.steer is None else request.steer
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        raise RequestError("steer must be a list of mappings, such as [{'layer': 6, 'vector': v, 'scale': 4.0}].")
    if not entries:
        return None
    width = model.backbone.spec.hidden_size
    totals = torch.zeros(2, len(layers), width, dtype=torch.float32, device="cpu")
    for number, entry in enumerate(entries):
        name = f"steer[{number}]"
        settings = _read_settings(name, entry)
        if settings.layer not in layers:
            raise RequestError(
                f"{name} is for layer {settings.layer}, and runner.steering.layers is {list(layers)}. "
                "Start the engine with that layer in the list."
            )
        vector = _read_vector(f"{name}.vector", entry.get("vector"), width)
        totals[_PHASES[settings.positions], layers.index(settings.layer)] += settings.scale * vector

    vectors = totals.to(model.backbone.dtype)
    if not vectors.isfinite().all():
        raise RequestError(f"in steer, scale times vector must be finite in {vectors.dtype}.")
    # Where the prompt ends matters to the KV cache only if the output is steered in another way.
    boundary = None if torch.equal(*vectors) else prompt.length
    return SteeringVectors(vectors=vectors, key=digest({"vectors": vectors, "layers": layers, "boundary": boundary}))


def _read_settings(name: str, entry: Mapping[str, object]) -> _Settings:
    for key in entry:
        if key not in _KEYS:
            raise RequestError(unknown("key", str(key), _KEYS, f"{name}."))
    given = {key: value for key, value in entry.items() if key != "vector" and value is not None}
    try:
        plain = msgspec.to_builtins(given, enc_hook=lambda scalar: scalar.item())  # NumPy's and torch's numbers
        settings: _Settings = conform(name, plain, _Settings)
    except ValueError as error:
        raise RequestError(str(error)) from None
    return settings


def _read_vector(name: str, value: object, width: int) -> Tensor:
    vector = to_tensor(name, value)
    if vector.shape not in ((width,), (1, width)) or vector.is_complex():  # an exported row is [1, width]
        raise RequestError(f"{name} has shape {list(vector.shape)}. This model takes {width} real numbers.")
    return vector.float().flatten()
