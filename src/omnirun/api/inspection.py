"""The Engine's methods that look at the model without running a step. They run in the caller's thread."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from omnirun.api import routing
from omnirun.engine.inputs.exports import hidden_layer, require_logits
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.errors import RequestError
from omnirun.models.api import Model, Speech
from omnirun.request.payload import to_tensor
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.validation import validated
from omnirun.system import machine

_NO_TOKENIZER = "this model has no tokenizer for its output. It is a talker, or its checkpoint lacks the files."


def tokenize(processor: InputProcessor, prompt: str | Request) -> list[int]:
    model = processor.model
    if isinstance(prompt, Request):
        if model.speech:
            raise RequestError("a talker's prompt is more than one row of ids. Give only its text.")
        prepared = routing.prepare(processor, prompt, "", quiet=True)
        assert isinstance(prepared, PreparedRequest), "only a talker's text is cut into segments"
        token_ids: list[int] = prepared.prompt.rows[:, 0].tolist()
        return token_ids
    text = validated(Request(text=prompt)).text
    if text is None:
        raise RequestError("there is nothing to tokenize. Give a string or a Request.")
    if model.speech:
        return model.speech.tokenize(text)
    if model.vocabulary is None:
        raise RequestError(_NO_TOKENIZER)
    return model.vocabulary.encode(text)


def detokenize(model: Model, token_ids: Any, skip_special_tokens: bool) -> str:
    vocabulary = model.vocabulary
    if vocabulary is None:
        raise RequestError(_NO_TOKENIZER)
    ids = validated(Request(token_ids=token_ids)).token_ids or []
    if model.head and max(ids, default=0) >= model.vocab_size:
        raise RequestError(f"token_ids holds an id beyond the vocabulary. Use ids below {model.vocab_size}.")
    return vocabulary.decode(ids) if skip_special_tokens else vocabulary.spell(ids)


def unembed(model: Model, device: torch.device, hidden: object, *, norm: bool) -> Tensor:
    require_logits(model)
    backbone = model.backbone
    width = backbone.spec.hidden_size
    states = to_tensor("hidden", hidden)
    if states.shape[-1:] != (width,):
        raise RequestError(f"hidden has shape {list(states.shape)}. This model's states are [..., {width}].")
    with machine.own_modes(device):
        rows = states.view(-1, width).to(device, backbone.dtype)
        logits = model.unembed(backbone.final_norm(rows) if norm else rows).float().cpu()
    machine.release_worker_threads()
    return logits.reshape(*states.shape[:-1], model.vocab_size)


def unembed_exports(model: Model, device: torch.device, tensors: Mapping[str, Any], *, norm: bool) -> dict[str, Tensor]:
    """The logits of each hidden state among a result's exports. Its name tells whether it has had the final norm."""
    logits = {}
    for name, states in tensors.items():
        if (layer := hidden_layer(name, model)) is not None:
            logits[name] = unembed(model, device, states, norm=norm and layer != -1)
    if not logits:
        raise RequestError('these tensors hold no hidden state. Ask for some, as with export=["hidden.*"].')
    return logits


def refuse_own_voice(name: str, speech: Speech | None) -> None:
    """Raises RequestError for a name under which this model could never use a saved voice."""
    if speech and isinstance(name, str) and speech.is_own_voice(name):
        raise RequestError(f"{name!r} is one of this model's own voices. Save yours under another name.")


def info(processor: InputProcessor, device: torch.device) -> dict[str, Any]:
    model = processor.model
    backbone = model.backbone
    speech = processor.speech_processor.model.speech
    return {
        "implementation": backbone.implementation,
        "device": str(device),
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "num_layers": backbone.spec.num_hidden_layers,
        "hidden_size": backbone.spec.hidden_size,
        "vocab_size": model.vocab_size if model.head else None,
        "max_len": processor.max_len,
        "eos_token_ids": sorted(model.eos_token_ids),
        "has_chat_template": model.vocabulary is not None and model.vocabulary.render_chat is not None,
        "steering_layers": list(processor.settings.offers),
        "sample_rate": speech.codec.sample_rate if speech else None,
    }
