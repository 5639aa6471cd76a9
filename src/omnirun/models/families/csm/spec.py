"""The keys of CSM's JSON files. The defaults are those of transformers."""

import attrs

from omnirun.models.codecs.mimi.spec import MimiSpec
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.system.checking import Count, Positive


@attrs.frozen(kw_only=True)
class LlamaSpec(DecoderSpec):
    """The backbone's dimensions, or the depth decoder's."""

    vocab_size: Positive  # of one codebook, with a few ids after the codec's own that are never audio
    rms_norm_eps: float = 1e-5
    rope_theta: float = 500_000.0


@attrs.frozen(kw_only=True)
class CsmSpec(LlamaSpec):
    """config.json"""

    num_codebooks: Positive
    text_vocab_size: Positive
    depth_decoder_config: LlamaSpec
    codec_config: MimiSpec
    codebook_eos_token_id: Count = 0
    tie_codebooks_embeddings: bool = True


@attrs.frozen(kw_only=True)
class GenerationSpec:
    """generation_config.json. A null there turns its setting off."""

    do_sample: bool = False
    temperature: float | None = 1.0
    top_k: int | None = 50
    top_p: float | None = 1.0
    repetition_penalty: float | None = 1.0
    depth_decoder_do_sample: bool = False
    depth_decoder_temperature: float | None = 1.0
    depth_decoder_top_k: int | None = 50
    depth_decoder_top_p: float | None = 1.0
