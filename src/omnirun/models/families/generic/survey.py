"""Finds out what a transformers model's attention is like, and whether that is all that connects its tokens.

A short prompt goes through the model twice: as transformers runs it, and as a step does, row by row. Attention is
replaced both times by a stand-in that reads no other token. The results then agree only if the model keeps no other
state, takes its positions from `position_ids`, and has nothing around its embeddings and its head that we leave out.
Recurrent mixers are transformers' the first time and ours the second, so they are checked too.

They are compared layer by layer, because in 16 bits the rounding of a deep model adds up to more than a fault would.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from omnirun.kernels import AttentionShape
from omnirun.kernels.recurrent import NOWHERE
from omnirun.models.families.generic import arguments
from omnirun.models.families.generic.architecture import NOT_CAUSAL, RECURRENT_LAYER_TYPES
from omnirun.models.families.generic.chain import is_chain
from omnirun.models.families.generic.layers import (
    ATTENTION,
    attention_forward,
    call_layer,
    needs_ids,
    run_rows,
    visiting,
)
from omnirun.models.families.generic.mixers import find_mixer, find_unknown_mixer, replace_mixers
from omnirun.models.layers.recurrent import BLANK, Recurrence, StateShape
from omnirun.models.loading.backend import Backend
from omnirun.system.quiet import quiet_transformers

_SURVEY = "omnirun_survey"  # the `attn_implementation` under which transformers says what its masks would be
_PROMPT_LENGTH = 7
_DIFFERS_BY_ROWS = (
    "its output changes when its tokens come one at a time. It has state beside the KV cache, or computes its "
    "positions or embeddings in a way of its own"
)


class UnsupportedError(Exception):
    """Its message completes the sentence "omnirun cannot run it, because ..."."""


class Findings(NamedTuple):
    layers: list[nn.Module]
    shapes: list[AttentionShape | None]  # for each layer; None if it has no attention
    final_norm: nn.Module
    # What a layer returns, as a template of arguments.py. None if layers pass anything that a build could not.
    output_template: Any
    state_shapes: dict[int, StateShape]  # by layer, for the recurrent ones
    is_chain: bool = False  # as chain.py defines that


class _Call(NamedTuple):
    """What a layer gave its attention."""

    query: Tensor
    key: Tensor
    mask: Any
    options: dict[str, Any]


@attrs.frozen
class _Mask:
    """Takes the place of a mask. `rule(batch, head, query, key)` says whether a position sees another."""

    rule: Callable[..., Tensor]

    def __getitem__(self, index: tuple[object, ...]) -> "_Mask":
        """Gemma 4 slices out the queries whose logits are wanted, and the survey wants them all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedError("it changes its attention mask in a way of its own")
        return self


AttentionInterface.register(_SURVEY, attention_forward)
AttentionMaskInterface.register(_SURVEY, lambda *, mask_function, **_: _Mask(mask_function))


class _StandIn:
    """A Visitor that notes each layer's calls of attention, and answers each token from that token alone."""

    def __init__(self, recurrences: dict[int, Recurrence] | None = None) -> None:
        self._recurrences = recurrences or {}  # by layer
        self.calls: list[list[_Call]] = []  # by layer
        self.output_templates: set[Any] = set()

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recurrence = self._recurrences.get(len(self.calls))
        self.calls.append([])
        output = call_layer(layer, self.attend, hidden, args, kwargs, recurrence)
        is_plain = arguments.is_plain((args, tuple(kwargs.values()), output), rows=len(hidden))
        self.output_templates.add(arguments.split(output, []) if is_plain else None)
        return output

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        self.calls[-1].append(_Call(query, key, mask, options))
        group = query.shape[1] // key.shape[1]
        # This is a sum because the rotary embeddings would cancel out of a product.
        gate = (query + key.repeat_interleave(group, 1))[..., :1].tanh()
        return (value.repeat_interleave(group, 1) * gate.to(value.dtype)).transpose(1, 2).contiguous()


class _WholePrompt(_StandIn):
    """Also keeps each layer's input."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []  # each [length, width]

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.inputs.append(hidden[0].clone())
        return super().run_layer(layer, hidden, args, kwargs)


class _ByRows(_StandIn):
    """Checks each layer's input against the whole prompt's, and goes on from the latter."""

    def __init__(self, whole: _WholePrompt, recurrences: dict[int, Recurrence], dtype: torch.dtype) -> None:
        super().__init__(recurrences)
        self._inputs = whole.inputs
        self._dtype = dtype

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index = len(self.calls)
        expected = self._inputs[index]
        length = len(expected)
        added = expected - self._inputs[index - 1] if index else expected
        error = (hidden[:length, 0] - expected).float().norm(dim=1)  # [length]
        rounding = torch.finfo(self._dtype).eps * expected.float().norm(dim=1)
        agrees = error <= _tolerance(self._dtype, narrow=0.05) * added.float().norm(dim=1) + rounding
        # In 16 bits, a near tie may send a row to another expert. A fault in a state or a position spoils most rows.
        num_excused = 0 if self._dtype == torch.float32 else length // 2
        if int((~agrees).sum()) > num_excused:
            raise UnsupportedError(_DIFFERS_BY_ROWS)
        return super().run_layer(layer, torch.cat([expected[:, None], hidden[length:]]), args, kwargs)


def refuse_other_state(layers: nn.ModuleList, config: Any) -> None:
    """Raises UnsupportedError for a layer that keeps a state, and has none of our mixers. It needs no weights."""
    layer_types = dict(enumerate(getattr(config, "layer_types", None) or ()))
    for index, layer in enumerate(layers):
        if name := find_unknown_mixer(layer):
            raise UnsupportedError(f"its layer {index} keeps a kind of state that omnirun lacks ({name})")
        if layer_types.get(index) in RECURRENT_LAYER_TYPES and not find_mixer(layer):
            raise UnsupportedError(
                f"its layers of the type {layer_types[index]} keep a kind of state that omnirun lacks"
            )


def survey(
    model: PreTrainedModel,
    decoder: PreTrainedModel,
    layers: nn.ModuleList,
    unembed: Callable[[Tensor], Tensor] | None,
    max_len: int,
    backend: Backend,
) -> Findings:
    """It also gives the `layers` our mixers. Raises UnsupportedError.

    `unembed` turns the output of `decoder` into the logits of `model`, if it has any.
    """
    embed = decoder.get_input_embeddings()
    length = min(_PROMPT_LENGTH, max_len)
    token_ids = torch.linspace(0, decoder.config.vocab_size // 2, length + 1, device=backend.device).long()[1:]

    whole = _WholePrompt()
    model.config._attn_implementation = _SURVEY
    states: list[Tensor] = []  # the decoder's output, [length, width]
    exact_convolutions = torch.backends.cudnn.flags(enabled=False, allow_tf32=False)
    hook = decoder.register_forward_hook(lambda _, args, output: states.append(output[0][0].to(backend.dtype)))
    # transformers warns that its own mixers are slow, but they run only here.
    with visiting(whole), exact_convolutions, hook, quiet_transformers():
        prompt = token_ids[None]
        output = model(input_ids=prompt, attention_mask=torch.ones_like(prompt), use_cache=False, return_dict=True)
    if unembed and not _agree(unembed(states[0]), output.logits[0], narrow_tolerance=0.01):
        raise UnsupportedError("it changes its logits in a way of its own")
    state_shapes = replace_mixers(layers, backend)
    shapes = [
        None if state_shapes and not calls else _attention_shape(layer, calls, max_len, backend.dtype)
        for layer, calls in enumerate(whole.calls)
    ]

    # Before version 5, transformers' GPT-2 applies these options only in its own eager attention.
    config = vars(decoder.config)
    scales_itself = config.get("scale_attn_by_inverse_layer_idx") or config.get("scale_attn_weights") is False
    if scales_itself and "scaling" not in whole.calls[0][0].options:
        raise UnsupportedError("this version of transformers does not pass on its attention's scale")

    # One more row stands for another request, at the last position. It must not change the others.
    by_rows = _ByRows(whole, trial_recurrences(state_shapes, length, backend.device), backend.dtype)
    model.config._attn_implementation = ATTENTION
    positions = torch.tensor([*range(length), max_len - 1], device=backend.device)
    row_ids = torch.cat([token_ids, token_ids[:1]])
    embeddings = embed(row_ids)
    final_modules: list[nn.Module] = []

    def note_if_final(module: nn.Module, args: object) -> None:
        if len(by_rows.calls) == len(shapes):
            final_modules.append(module)

    hooks = [child.register_forward_pre_hook(note_if_final) for child in decoder.children()]
    hidden = run_rows(decoder, row_ids if needs_ids(decoder) else embeddings, positions, by_rows)
    for hook in hooks:
        hook.remove()

    if not embeddings.shape[1] == hidden.shape[1] == decoder.config.hidden_size:
        raise UnsupportedError("its embeddings are not as wide as its layers")
    if not _agree(hidden[:length].to(backend.dtype), states[0], narrow_tolerance=0.1):
        raise UnsupportedError(_DIFFERS_BY_ROWS)
    output_template = by_rows.output_templates.pop() if len(by_rows.output_templates) == 1 else None
    final_norm = nn.Sequential(*final_modules)
    # A weight elsewhere may do nothing in the trial, as zeros do, and yet matter after `update_weights`.
    known = {id(weight) for module in (embed, layers, final_norm) for weight in module.parameters()}
    may_chain = not needs_ids(decoder) and all(id(weight) in known for weight in decoder.parameters())
    chains = may_chain and is_chain(decoder, final_norm, embeddings, positions, output_template)
    return Findings(list(layers), shapes, final_norm, output_template, state_shapes, chains)


def survey_layer(decoder: nn.Module, layer: nn.Module, width: int, backend: Backend) -> Findings:
    """For a decoder of one layer, which only drafts. What it computes need not be checked, and it makes no mask."""
    by_rows = _StandIn()
    rows = torch.zeros(2, width, dtype=backend.dtype, device=backend.device)
    run_rows(decoder, rows, torch.arange(2, device=backend.device), by_rows)
    [[call]] = by_rows.calls
    shape = _shape_of(call, call.options.get("sliding_window") or 0, backend.dtype)
    return Findings([layer], [shape], nn.Identity(), by_rows.output_templates.pop(), {})


def trial_recurrences(shapes: dict[int, StateShape], length: int, device: torch.device) -> dict[int, Recurrence]:
    """For a prompt of `length` rows, and then one row of another request. No state is kept."""
    route = torch.full((length + 1, 3), NOWHERE, device=device)
    route[::length, 0] = BLANK
    groups = torch.tensor([[1, length, length], [1, 1, 1]], device="cpu")
    return {index: Recurrence(shape.allocate(2, device), route, groups) for index, shape in shapes.items()}


def _attention_shape(layer: int, calls: list[_Call], max_len: int, dtype: torch.dtype) -> AttentionShape:
    if len(calls) != 1:
        raise UnsupportedError(f"its layer {layer} does not make one call of transformers' attention interface")
    [(query, _, mask, options)] = calls
    for name, value in options.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            raise UnsupportedError(f"its attention has learned sinks or biases ({name})")
    if not isinstance(mask, _Mask):
        raise UnsupportedError("it makes its attention mask in a way of its own")
    return _shape_of(calls[0], _window(mask, max_len, query.device), dtype)


def _shape_of(call: _Call, window: int, dtype: torch.dtype) -> AttentionShape:
    return AttentionShape(
        heads=call.query.shape[1],
        kv_heads=call.key.shape[1],
        dim=call.key.shape[3],
        dtype=dtype,
        window=window,
        softcap=float(call.options.get("softcap") or 0),
    )


def _window(mask: _Mask, max_len: int, device: torch.device) -> int:
    """The sliding window of a causal mask, or 0 if it has none within `max_len`."""
    keys = torch.arange(max_len, device=device)
    seen_by = functools.partial(mask.rule, keys[0], keys[0])
    window = int(seen_by(keys[-1], keys).sum())
    for query in keys[[0, max_len // 3, max(max_len - 2, 0), max_len - 1]]:
        if not torch.equal(seen_by(query, keys), (keys <= query) & (keys > query - window)):
            raise UnsupportedError(NOT_CAUSAL)
    return 0 if window == max_len else window


def _agree(actual: Tensor, expected: Tensor, *, narrow_tolerance: float) -> bool:
    """Both are [length, outputs]."""
    tolerance = _tolerance(actual.dtype, narrow=narrow_tolerance)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _tolerance(dtype: torch.dtype, *, narrow: float) -> float:
    """A kernel may round differently for another shape, and 16 bits show that more."""
    return 1e-3 if dtype == torch.float32 else narrow
