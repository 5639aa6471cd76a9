"""A request's `steer` field, checked against the engine and folded into one edit for each site and position."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.errors import RequestError
from omnirun.models.api import Model
from omnirun.models.layers.steering import NO_EDIT, SITES, Offer
from omnirun.request.payload import digest, to_tensor
from omnirun.request.prepared import Prompt, SteeringVectors
from omnirun.request.request import Request
from omnirun.system.checking import conform, unknown

_KEYS = "layer", "site", "op", "vector", "scale", "positions"
_PROMPT, _OUTPUT = range(2)  # the numbers of the plans for the positions that no entry lists


class _Settings(msgspec.Struct):
    """An entry without its vector."""

    layer: int
    site: Literal["input", "attention_out", "mlp_out"] = "input"
    op: Literal["add", "set", "project_out"] = "add"
    scale: float = 1.0
    positions: Literal["all", "prompt", "output"] | Annotated[list[int], Meta(min_length=1)] = "all"


class _Entry(NamedTuple):
    name: str
    settings: _Settings
    vectors: Tensor  # [1, width], or a row for each listed position
    rows: dict[int, int]  # by listed position: its row of `vectors`


class _Edit(NamedTuple):
    """What any number of entries do to a value: drop it or project a direction out of it, and then add an offset."""

    keeps: bool = True
    direction: Tensor | None = None
    offset: Tensor | None = None

    def followed_by(self, entry: _Entry, vector: Tensor) -> "_Edit":
        settings = entry.settings
        if settings.op == "set":
            return _Edit(False, None, settings.scale * vector)
        if settings.op == "add":
            earlier = 0 if self.offset is None else self.offset
            return self._replace(offset=earlier + settings.scale * vector)
        if self.direction is not None:
            raise RequestError(f"{entry.name} is a second project_out at one site and position. Keep one.")
        unit = (vector.double() / vector.double().norm()).float()
        offset = None if self.offset is None else self.offset - (self.offset @ unit) * unit
        return _Edit(self.keeps, unit if self.keeps else None, offset)


def steering_vectors(
    request: Request, prompt: Prompt, max_tokens: int, model: Model, offers: Mapping[int, Offer], max_vectors: int
) -> SteeringVectors | None:
    """`offers` are those of the engine's listed layers. Raises RequestError."""
    given = () if request.steer is None else request.steer
    if not isinstance(given, list | tuple) or not all(isinstance(entry, Mapping) for entry in given):
        raise RequestError("steer must be a list of mappings, such as [{'layer': 6, 'vector': v, 'scale': 4.0}].")
    if not given:
        return None
    width = model.backbone.spec.hidden_size
    num_fed = prompt.length + max(max_tokens - 1, 0)
    entries = []
    listed: set[int] = set()
    for number, values in enumerate(given):
        entries.append(_read_entry(f"steer[{number}]", values, offers, width, prompt.length, num_fed))
        listed.update(entries[-1].rows)
        if listed and min(listed) < prompt.num_kv_rows:
            raise RequestError(
                f"steer[{number}].positions lists one of the voice's {prompt.num_kv_rows} positions, which are never "
                "computed. List later ones, or count back from the prompt's end with negative numbers."
            )
        _check_count(len(listed), max_vectors)

    plan_of = np.full(max(prompt.length, max(listed, default=0) + 1), _OUTPUT, np.int16)
    plan_of[: prompt.length] = _PROMPT
    plan_of[sorted(listed)] = np.arange(2, 2 + len(listed))
    # Each plan's phase and its own position, if it has one.
    places: list[tuple[str, int | None]] = [("prompt", None), ("output", None)]
    places += [("prompt" if position < prompt.length else "output", position) for position in sorted(listed)]

    numbers: dict[bytes, int] = {}  # of the distinct vectors, by their values

    def number_of(vector: Tensor | None) -> int:
        if vector is None:
            return 0
        number = numbers.setdefault(vector.numpy().tobytes(), len(numbers) + 1)
        _check_count(number, max_vectors)
        return number

    layers = tuple(offers)
    plans = np.tile(np.array(NO_EDIT, np.int64), (len(places), len(layers), len(SITES), 1))
    for plan, (phase, position) in zip(plans, places, strict=True):
        for (layer, site), edit in _edits_at(entries, phase, position).items():
            plan[layers.index(layer), SITES.index(site)] = edit.keeps, number_of(edit.direction), number_of(edit.offset)

    vectors = torch.frombuffer(bytearray().join(numbers), dtype=torch.float32).view(-1, width).to(model.backbone.dtype)
    if not vectors.isfinite().all():
        raise RequestError(f"in steer, scale times vector must be finite in {vectors.dtype}.")
    is_uniform = not listed and np.array_equal(plans[_PROMPT], plans[_OUTPUT])
    # Where the prompt ends matters to the KV cache only if not all positions are steered alike.
    where = None if is_uniform else (prompt.length, sorted(listed))
    key = digest({"vectors": vectors, "plans": torch.from_numpy(plans), "layers": layers, "where": where})
    is_edited = (plans != NO_EDIT).any((1, 2, 3))[plan_of]
    return SteeringVectors(
        vectors=vectors,
        plans=torch.from_numpy(plans),
        plan_of=torch.from_numpy(plan_of),
        is_uniform=is_uniform,
        first_position=int(is_edited.argmax()) if is_edited.any() else len(plan_of),
        key=key,
    )


def require_listed(name: str, layer: int, offers: Mapping[int, Offer], *, outputs: bool) -> None:
    """Raise RequestError unless the layer is listed and, if the request needs its sublayers' `outputs`, has those."""
    if layer not in offers:
        raise RequestError(
            f"{name} is for layer {layer}, and runner.steering.layers is {list(offers)}. "
            "Start the engine with that layer in the list."
        )
    if outputs and not offers[layer].has_outputs:
        raise RequestError(
            f"{name} needs a layer that adds the outputs of two sublayers to its input, and omnirun has found no such "
            f"pair in layer {layer}. Use the layers' inputs."
        )


def _edits_at(entries: Sequence[_Entry], phase: str, position: int | None) -> dict[tuple[int, str], _Edit]:
    """By layer and site: what the entries do, in their order, at a listed position or at the rest of a phase."""
    edits: dict[tuple[int, str], _Edit] = {}
    for entry in entries:
        settings = entry.settings
        if position in entry.rows or settings.positions in ("all", phase):
            site = settings.layer, settings.site
            row = 0 if position is None else entry.rows.get(position, 0)
            edits[site] = edits.get(site, _Edit()).followed_by(entry, entry.vectors[row])
    return edits


def _check_count(count: int, max_vectors: int) -> None:
    if count > max_vectors:
        raise RequestError(
            f"steer may list {max_vectors} positions, and come to as many different vectors. "
            "Give fewer, or raise runner.steering.max_vectors."
        )


def _read_entry(
    name: str, values: Mapping[str, object], offers: Mapping[int, Offer], width: int, prompt_length: int, num_fed: int
) -> _Entry:
    settings = _read_settings(name, values)
    require_listed(name, settings.layer, offers, outputs=settings.site != "input")
    indices = [] if isinstance(settings.positions, str) else settings.positions
    if not all(-prompt_length <= index < num_fed for index in indices):
        raise RequestError(
            f"{name}.positions must be from {-prompt_length} to {num_fed - 1}, which this request feeds."
        )

    vectors = to_tensor(f"{name}.vector", values.get("vector"))
    shapes = (width,), (1, width), (len(indices) or 1, width)  # an exported row is [1, width]
    if vectors.shape not in shapes or vectors.is_complex():
        raise RequestError(
            f"{name}.vector has shape {list(vectors.shape)}. This model takes {width} real numbers, or a row of those "
            "for each index in positions."
        )
    vectors = vectors.float().view(-1, width)
    if settings.op == "project_out" and (settings.scale != 1 or not vectors.any(1).all()):
        raise RequestError(f"{name} projects a direction out, so it takes no scale, and no vector of zeros.")

    positions = [index if index >= 0 else prompt_length + index for index in indices]
    rows = {position: row % len(vectors) for row, position in enumerate(positions)}
    if len(rows) < len(positions):
        raise RequestError(f"{name}.positions has a position twice. List each once.")
    return _Entry(name, settings, vectors, rows)


def _read_settings(name: str, entry: Mapping[str, object]) -> _Settings:
    for key in entry:
        if key not in _KEYS:
            raise RequestError(unknown("key", str(key), _KEYS, f"{name}."))
    given = {key: value for key, value in entry.items() if key != "vector" and value is not None}
    try:
        plain = msgspec.to_builtins(given, enc_hook=lambda array: array.tolist())  # NumPy's and torch's numbers
        settings: _Settings = conform(name, plain, _Settings)
    except ValueError as error:
        raise RequestError(str(error)) from None
    return settings
