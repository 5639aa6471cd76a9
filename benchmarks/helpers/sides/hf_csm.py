"""transformers' CSM with random weights: `generate`, sampling as the makers do, with its audio decoded."""

from typing import Any

import torch
import transformers

from benchmarks.helpers.sides import Generate


def load(dims: dict[str, Any], dtype: str) -> Generate:
    transformers.logging.set_verbosity_error()
    config = transformers.CsmConfig(**dims["config"])
    torch.manual_seed(0)
    model = transformers.CsmForConditionalGeneration._from_config(config, dtype=getattr(torch, dtype)).eval()

    # The last ids of each codebook are not the codec's, and must not be drawn. A logit of 0 is never in the top 50.
    codebook_size = config.codec_config.codebook_size
    model.lm_head.weight.data[codebook_size:] = 0
    model.depth_decoder.codebooks_head.weight.data.normal_(0, config.initializer_range)
    model.depth_decoder.codebooks_head.weight.data[..., codebook_size:] = 0

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ids = torch.tensor(prompts)
        audio = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            output_audio=True,
            **dims["generation_config"],
        )
        return [len(samples) // 1920 for samples in audio]

    return generate
