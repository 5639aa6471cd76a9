"""A request's `export` field, checked against the model."""

import re
from collections.abc import Mapping

from omnirun.engine.inputs.steering import require_listed
from omnirun.errors import RequestError
from omnirun.models.api import NO_HEAD, Model
from omnirun.models.layers.steering import Offer, reading_widths
from omnirun.request.prepared import Export
from omnirun.request.request import Request
from omnirun.system.checking import unknown

MAX_PATTERN_MB = 256  # for all of one request's attention patterns
_SITES = "attention_out", "mlp_out", "attention"
_SITE_NAME = re.compile(rf"({'|'.join(_SITES)})\.(-?\d{{1,9}}|N|\*)")


def export_params(request: Request, model: Model, extra: tuple[str, ...], offers: Mapping[int, Offer]) -> Export:
    """`extra` are the names that a user's exporter offers, and `offers` are those of the listed layers."""
    depth = model.backbone.spec.num_hidden_layers
    speech_names = ["latents" if model.speech.is_continuous else "codes", "waveform"] if model.speech else []
    offered = ["hidden", "hidden.N", "hidden.*", "logits", "token_ids", *speech_names, *extra]
    offered += [f"{site}.N" for site in _SITES]
    readings = list(reading_widths(offers, model.backbone.spec.hidden_size))
    names: list[str] = []
    for name in dict.fromkeys(request.export or ()):
        if name == "hidden.*":
            names += [f"hidden.{layer}" for layer in range(depth + 1)]
        elif offers and name.endswith("*") and _SITE_NAME.fullmatch(name):
            listed = [name.replace("*", str(layer)) for layer in offers]
            names += [own for own in listed if own in readings] or listed  # if no layer has it, the refusal says why
        else:
            names.append(name)

    layers = {}
    sites = {}
    for name in names:
        if (layer := hidden_layer(name, model)) is not None:
            layers[name] = layer
        elif name == "logits" and name not in extra:
            require_logits(model)
            layers[name] = -1  # the exporter picks the rows, and the runner puts them through the head
        elif name not in extra and (match := _SITE_NAME.fullmatch(name)):
            site = match[1]
            layer = sites[name] = _site_layer(name, site, match[2], depth, offers)
            if site != "attention":  # the runner puts the readings after the hidden states
                layers[name] = depth + 1 + readings.index(f"{site}.{layer}")
        elif name == "codes" and "latents" in speech_names:
            raise RequestError("this model's frames are continuous, so it has no codes. Export latents.")
        elif name not in offered:
            raise RequestError(unknown("export", name, offered))
    unique_names = tuple(dict.fromkeys(names))
    return Export(
        names=unique_names,
        layers=layers,
        positions=request.export_positions or "all",
        extra=tuple(name for name in unique_names if name in extra),
        sites=sites,
    )


def pattern_bytes(export: Export, offers: Mapping[int, Offer], prompt_length: int, max_tokens: int) -> int:
    """The most memory that a request's attention patterns can take, in float32."""
    fed = prompt_length + (0 if export.positions == "prompt" else max(max_tokens - 1, 0))
    rows = {"output": fed - prompt_length, "last": 1}.get(export.positions, fed)
    shapes = (offers[layer].attention for layer in export.patterns.values())
    return 4 * sum(shape.heads for shape in shapes if shape) * rows * fed


def refuse_large_patterns(export: Export, offers: Mapping[int, Offer], prompt_length: int, max_tokens: int) -> None:
    if export.patterns and (size := pattern_bytes(export, offers, prompt_length, max_tokens)) > MAX_PATTERN_MB << 20:
        raise RequestError(
            f"the attention patterns could take {size >> 20:,} MB, and the limit is {MAX_PATTERN_MB} MB. "
            "Lower max_tokens, export fewer layers, or set export_positions=last."
        )


def _site_layer(name: str, site: str, number: str, depth: int, offers: Mapping[int, Offer]) -> int:
    if number in ("N", "*") or not -depth <= int(number) < depth:
        raise RequestError(
            f"this engine has no {name}. Name a layer of runner.steering.layers, which is {list(offers)}."
        )
    layer = int(number) % depth
    require_listed(name, layer, offers, outputs=site != "attention")
    if site == "attention" and offers[layer].attention is None:
        raise RequestError(f"layer {layer} has no attention pattern that omnirun can read. Remove {name}.")
    return layer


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
    if model.speech and model.speech.is_continuous:
        raise RequestError("this model does not choose among tokens, so it has no logits. Export latents.")
    if model.token_rule:
        raise RequestError("this model computes only the logits of tokens that can come next. Ask for logprobs.")
