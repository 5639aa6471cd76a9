"""The `qwen-tts` package with random weights: the two calls that its `generate_custom_voice` makes after tokenizing."""

import sys
import types
from typing import Any

import torch
import transformers

from benchmarks.helpers.sides import Generate

_ROLE, _CLOSING = [151644, 77091, 198], [151645, 198, 151644, 77091, 198]


def load(dims: dict[str, Any], dtype: str) -> Generate:
    transformers.logging.set_verbosity_error()
    # Only the package's 25 Hz codec uses torchaudio, and not every torch has a build of it.
    for name in ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[name] = types.ModuleType(name)
    from qwen_tts.core import Qwen3TTSTokenizerV2Config
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration
    from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Decoder

    talker = dims["config"]["talker_config"]
    talker["rope_scaling"] = {"rope_type": "default", "interleaved": True, "mrope_section": [24, 20, 20]}
    talker["spk_is_dialect"] = dict.fromkeys(talker["spk_id"], False)
    talker["code_predictor_config"]["num_code_groups"] = talker["num_code_groups"]
    torch.manual_seed(0)
    options = {"dtype": getattr(torch, dtype), "attn_implementation": "sdpa"}
    model = Qwen3TTSForConditionalGeneration._from_config(Qwen3TTSConfig(**dims["config"]), **options).eval()
    codec_config = Qwen3TTSTokenizerV2Config(**dims["speech_tokenizer/config"]).decoder_config
    codec = Qwen3TTSTokenizerV2Decoder._from_config(codec_config, **options).eval()
    model.talker.codec_head.weight.data[talker["codec_eos_token_id"]] = 0  # a logit of 0 is never in the top 50

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        codes, _ = model.generate(
            input_ids=[torch.tensor([_ROLE + prompt + _CLOSING]) for prompt in prompts],
            languages=["auto"] * len(prompts),
            speakers=["serena"] * len(prompts),
            non_streaming_mode=True,
            max_new_tokens=count + 1,
        )
        audio = codec.chunked_decode(torch.stack(codes).transpose(1, 2))
        return [row.shape[-1] // 1920 for row in audio]

    return generate
