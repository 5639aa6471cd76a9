"""Loads Llama, Qwen2, Qwen3 and Qwen3-MoE."""

import attrs

from omnirun.checking import Positive
from omnirun.errors import ConfigError
from omnirun.models.api import Model, longest_sequence
from omnirun.models.layers.decoder import Decoder, DecoderFeatures, DecoderSpec, load_backbone
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint, ModelConfig
from omnirun.models.loading.weights import Reader
from omnirun.models.text.prompt import TextPrompter
from omnirun.models.text.vocabulary import load_vocabulary
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request

FAMILIES = {
    "llama": ("LlamaForCausalLM", DecoderFeatures()),
    "qwen2": ("Qwen2ForCausalLM", DecoderFeatures(qkv_bias=True)),
    "qwen3": ("Qwen3ForCausalLM", DecoderFeatures(qk_norm=True)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DecoderFeatures(qk_norm=True, experts=True)),
}


@attrs.frozen(kw_only=True)
class _Spec(DecoderSpec):
    model_type: str
    vocab_size: Positive
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False


@attrs.frozen(kw_only=True)
class _Generation:
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    eos_token_id: int | list[int] | None = None


def load_text_model(checkpoint: Checkpoint, backend: Backend, config: ModelConfig) -> Model:
    spec = checkpoint.read("config", _Spec)
    if spec.use_sliding_window:
        raise ConfigError(
            f"'{checkpoint.name}' sets use_sliding_window, which is not supported. "
            "Set it to false in config.json and keep model.max_len within the window."
        )
    max_len, weights = longest_sequence(config.max_len, spec), checkpoint.weights()
    reader = Reader(weights, backend)
    backbone = load_backbone(spec, FAMILIES[spec.model_type][1], reader / "model", max_len)
    model = text_model(
        checkpoint, reader, backbone, spec.vocab_size, max_len, spec.eos_token_id, tied=spec.tie_word_embeddings
    )
    weights.finish(unused=["*.rotary_emb.inv_freq"])
    return model


def text_model(
    checkpoint: Checkpoint,
    reader: Reader,
    backbone: Decoder,
    size: int,
    max_len: int,
    eos: int | list[int] | None,
    *,
    tied: bool,
) -> Model:
    """All that lies around a backbone, for a vocabulary of this `size`."""
    generation, width = checkpoint.read("generation_config", _Generation, optional=True), backbone.spec.hidden_size
    tied = tied and f"{reader.prefix}lm_head.weight" not in reader.weights
    table = reader.for_embeddings(backbone.spec.num_hidden_layers, also_here=tied).stored(
        "model.embed_tokens.weight", size, width
    )
    head = reader.layer("lm_head", (size, width), lambda: table) if tied else (reader / "lm_head").linear(size, width)
    eos = eos if generation.eos_token_id is None else generation.eos_token_id
    eos_token_ids = frozenset(i for i in ([eos] if isinstance(eos, int) else eos or ()) if 0 <= i < size)
    vocabulary = load_vocabulary(checkpoint, size, eos_token_ids)
    return Model(
        embed=lambda rows: table.index_select(0, rows[:, 0].clamp(min=0)).to(backbone.dtype),
        encoder=None,
        backbone=backbone,
        head=head,
        speech=None,
        max_len=max_len,
        blank_row=(ABSENT,),
        eos_token_ids=vocabulary.eos_token_ids if vocabulary else eos_token_ids,
        forbidden_token_ids=frozenset(),
        defaults=Request(
            temperature=generation.temperature if generation.do_sample else 0.0,
            top_k=generation.top_k,
            top_p=generation.top_p,
            min_p=generation.min_p,
            repetition_penalty=generation.repetition_penalty,
            max_tokens=generation.max_new_tokens,
        ),
        prompter=TextPrompter(vocabulary, size),
        vocabulary=vocabulary,
        notice=None,
    )
