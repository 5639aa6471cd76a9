"""transformers' Pocket TTS with random weights: `generate` after a voice's cache, with its audio decoded."""

from typing import Any

import torch
import transformers

from benchmarks.helpers.sides import Generate


def load(dims: dict[str, Any], dtype: str) -> Generate:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    options = {"dtype": getattr(torch, dtype)}
    config = transformers.PocketTTSConfig(**dims["config"])
    model = transformers.PocketTTSForConditionalGeneration._from_config(config, **options).eval()
    codec_config = transformers.PocketTTSAudioTokenizerConfig(**dims["codec"]["config"])
    codec = transformers.PocketTTSAudioTokenizerModel._from_config(codec_config, **options).eval()
    shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, dims["voices"]["alba"], config.head_dim
    voice = torch.randn(shape, **options)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ids = torch.tensor([[*prompt, config.audio_bos_token_id] for prompt in prompts])
        layers = [tuple(layer.expand(-1, len(prompts), -1, -1, -1)) for layer in voice]
        latents = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            cache=transformers.DynamicCache(layers, config=config),
            max_new_tokens=count,
            eos_threshold=torch.inf,
            **dims["generation_config"],
        )
        return [row.shape[-1] // 1920 for row in codec.decode(torch.stack(latents)).audio_values]

    return generate
