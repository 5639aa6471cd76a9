"""Loads the thinker: a text model of experts, and its audio encoder."""

import attrs

from omnirun.models.api import Model
from omnirun.models.families.qwen3_speech.omni.audio_encoder import AudioEncoder
from omnirun.models.families.qwen3_speech.omni.prompt import ThinkerPrompter
from omnirun.models.families.qwen3_speech.omni.spec import MelSpec, OmniSpec
from omnirun.models.layers.decoder import load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.text.model import load_embeddings, text_model


def load(context: LoadContext) -> Model:
    """Without images, the three axes of the thinker's rotary positions are equal, so plain rope gives the same."""
    checkpoint = context.checkpoint
    spec = checkpoint.read("config", OmniSpec)
    thinker = spec.thinker_config
    text = thinker.text_config
    max_len = context.max_len(text)
    mel = checkpoint.read("preprocessor_config", MelSpec, optional=True)

    weights = checkpoint.weights()
    reader = Reader(weights, context.backend) / "thinker"
    encoder = AudioEncoder(thinker.audio_config, mel, reader / "audio_tower")
    backbone = load_backbone(text, DecoderFeatures(qk_norm=True, experts=True), reader / "model", max_len)
    embed, head = load_embeddings(reader, reader / "model", text, text.vocab_size, tied=thinker.tie_word_embeddings)
    model = text_model(checkpoint, embed, backbone, head, text.vocab_size, max_len, spec.im_end_token_id)
    weights.finish(unused=["thinker.visual.*", "talker.*", "code2wav.*"])
    prompter = ThinkerPrompter(model.vocabulary, text.vocab_size, thinker, encoder, max_len)
    return attrs.evolve(model, prompter=prompter, encoder=encoder, has_talker=spec.enable_audio_output)
