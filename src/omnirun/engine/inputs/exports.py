"""A request's `export` field, checked against the model."""

import re

from omnirun.errors import RequestError
from omnirun.models.api import NO_HEAD, Model
from omnirun.request.prepared import Export
from omnirun.request.request import Request
from omnirun.system.checking import unknown


def export_params(request: Request, model: Model, extra: tuple[str, ...]) -> Export:
    """`extra` are the names that a user's exporter offers."""
    depth = model.backbone.spec.num_hidden_layers
    speech_names = ["codes", "waveform"] if model.speech else []
    offered = ["hidden", "hidden.N", "hidden.*", "logits", "token_ids", *speech_names, *extra]
    names: list[str] = []
    for name in dict.fromkeys(request.export or ()):
        names += [f"hidden.{layer}" for layer in range(depth + 1)] if name == "hidden.*" else [name]

    layers = {}
    for name in names:
        if (layer := hidden_layer(name, model)) is not None:
            layers[name] = layer
        elif name == "logits" and name not in extra:
            require_logits(model)
            layers[name] = -1  # the exporter picks the rows, and the runner puts them through the head
        elif name not in offered:
            raise RequestError(unknown("export", name, offered))
    unique_names = tuple(dict.fromkeys(names))
    return Export(
        names=unique_names,
        layers=layers,
        positions=request.export_positions or "all",
        extra=tuple(name for name in unique_names if name in extra),
    )


def hidden_layer(name: str, model: Model) -> int | None:
    """The index of the hidden state that an export names, which is -1 for the last. None for any other export."""
    depth = model.backbone.spec.num_hidden_layers
    match = re.fullmatch(r"hidden(?:\.(-?\d{1,9}|N))?", name)
    if match is None:
        return None
    if match[1] == "N" or not -depth - 1 <= (layer := int(match[1] or depth)) <= depth:
        raise RequestError(f"this model has no {name}. Export hidden.0 to hidden.{depth}.")
    layer %= depth + 1
    return -1 if layer == depth else layer


def require_logits(model: Model) -> None:
    """Raise RequestError unless a hidden state alone decides the model's logits."""
    if model.head is None:
        raise RequestError(NO_HEAD)
    if model.token_rule:
        raise RequestError("this model computes only the logits of tokens that can come next. Ask for logprobs.")
