"""qwentts.cpp, a ggml port of Qwen3-TTS, with random weights that are written straight into its two GGUF files."""

import functools
import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import qwentts_cpp_cpu

from benchmarks.helpers.sides import Generate
from benchmarks.helpers.sides.llama_native import save

Shapes = Iterator[tuple[str, tuple[int, ...]]]

# The template's words, and a letter for each token of a prompt. Only "assistant" is merged, as it must be one token.
_SPECIAL = {"im_start": "<|im_start|>", "im_end": "<|im_end|>", "tts_pad": "<p>", "tts_bos": "<b>", "tts_eos": "<e>"}
_LETTERS, _ROLE = "bcdefghjklm", "assistant"
_TOKENS = [*_SPECIAL.values(), "<|endoftext|>", "Ċ", *_LETTERS, *"asitn", *(_ROLE[:n] for n in range(2, 10))]
_MERGES = [f"{_ROLE[:n]} {_ROLE[n]}" for n in range(1, 9)]


def _layers(prefix: str, config: dict[str, Any], vectors: dict[str, int]) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    matrices = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices |= {"attn_output": (width, queries), "attn_norm": (width,), "ffn_norm": (width,)}
    matrices |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"{prefix}.blk.{layer}.{name}.weight", shape) for name, shape in matrices.items())
        yield from ((f"{prefix}.blk.{layer}.{name}", (size,)) for name, size in vectors.items())


def _biased(name: str, *shape: int, outputs: int | None = None) -> Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", (outputs or shape[0],)


def _snake(name: str, channels: int) -> Shapes:
    yield from ((f"{name}.{part}", (channels,)) for part in ("alpha", "beta"))


def _talker_shapes(talker: dict[str, Any]) -> Shapes:
    """The text embedding has only the rows in use, which changes no time."""
    mtp, width, text_width = talker["code_predictor_config"], talker["hidden_size"], talker["text_hidden_size"]
    for prefix, config in ("talker", talker), ("code_pred", mtp):
        yield from _layers(prefix, config, {f"attn_{x}_norm.weight": config["head_dim"] for x in "qk"})
        yield f"{prefix}.output_norm.weight", (config["hidden_size"],)
    yield "talker.text_embd.weight", (len(_TOKENS), text_width)
    yield from _biased("talker.text_proj.fc1", text_width, text_width)
    yield from _biased("talker.text_proj.fc2", width, text_width)
    for name in "codec_embd", "codec_head":
        yield f"talker.{name}.weight", (talker["vocab_size"], width)
    for group in range(talker["num_code_groups"] - 1):
        yield from ((f"code_pred.{x}.{group}.weight", (mtp["vocab_size"], width)) for x in ("codec_embd", "lm_head"))


def _codec_shapes(codec: dict[str, Any]) -> Shapes:
    width, latent, code_width = codec["hidden_size"], codec["latent_dim"], codec["codebook_dim"]
    for part, count in ("vq_first", 1), ("vq_rest", codec["num_quantizers"] - 1):
        yield f"{part}.output_proj.weight", (code_width, code_width // 2, 1)
        yield from ((f"{part}.{n}.codebook", (codec["codebook_size"], code_width // 2)) for n in range(count))
    yield from _biased("pre_conv", latent, code_width, 3)
    yield from _biased("pre_tfm.input_proj", width, latent)
    yield from _layers("pre_tfm", codec, {"attn_scale": width, "ffn_scale": width})
    yield "pre_tfm.norm.weight", (width,)
    yield from _biased("pre_tfm.output_proj", latent, width)
    for n, ratio in enumerate(codec["upsampling_ratios"]):
        yield from _biased(f"upsample.{n}.conv", latent, latent, ratio)
        yield from _biased(f"upsample.{n}.dwconv", latent, 1, 7)
        yield from _biased(f"upsample.{n}.norm", latent)
        yield from _biased(f"upsample.{n}.pwconv1", 4 * latent, latent)
        yield from _biased(f"upsample.{n}.pwconv2", latent, 4 * latent)
        yield f"upsample.{n}.gamma", (latent,)
    channels = codec["decoder_dim"]
    yield from _biased("dec.0.conv", channels, latent, 7)
    for n, rate in enumerate(codec["upsample_rates"], 1):
        yield from _snake(f"dec.{n}.snake", channels)
        yield from _biased(f"dec.{n}.conv_t", channels, channels // 2, 2 * rate, outputs=channels // 2)
        channels //= 2
        for unit in range(3):
            for half, taps in (1, 7), (2, 1):
                yield from _snake(f"dec.{n}.res.{unit}.act{half}", channels)
                yield from _biased(f"dec.{n}.res.{unit}.conv{half}", channels, channels, taps)
    yield from _snake("dec.5.snake", channels)
    yield from _biased("dec.6.conv", 1, channels, 7)


def _talker_settings(talker: dict[str, Any]) -> dict[str, Any]:
    own = {"model_type": "custom_voice", "model_size": "0b6", "tokenizer_type": "qwen3_tts_tokenizer_12hz"}
    own |= {"num_code_groups": talker["num_code_groups"], "talker.rope.mrope_section": [24, 20, 20]}
    own |= {f"talker.{key}": talker[key] for key in ("text_vocab_size", "text_hidden_size")}
    names = {"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size", "vocab_size": "vocab_size"}
    names |= {"block_count": "num_hidden_layers", "attention.key_length": "head_dim"}
    names |= {"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"}
    for prefix, config in ("talker", talker), ("code_pred", talker["code_predictor_config"]):
        own |= {f"{prefix}.{theirs}": config[key] for theirs, key in names.items()}
        own |= {f"{prefix}.rope.freq_base": float(config["rope_theta"]), f"{prefix}.context_length": 32768}
        own[f"{prefix}.attention.layer_norm_rms_epsilon"] = 1e-6
    own |= {
        f"codec.{x}_id": talker[f"codec_{x}_id"] for x in ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
    }
    own |= {"codec.eos_id": talker["codec_eos_token_id"], "codec.speaker_dialects": [""] * len(talker["spk_id"])}
    for name, ids in ("language", talker["codec_language_id"]), ("speaker", talker["spk_id"]):
        own |= {f"codec.{name}_names": list(ids), f"codec.{name}_ids": list(ids.values())}
    own |= {f"text.{name}_id": _TOKENS.index(token) for name, token in _SPECIAL.items()}
    tokenizer = {"tokenizer.ggml.tokens": _TOKENS, "tokenizer.ggml.merges": _MERGES}
    return {f"qwen3-tts.{key}": value for key, value in own.items()} | tokenizer


def _codec_settings(codec: dict[str, Any]) -> dict[str, Any]:
    own = {"num_semantic_quantizers": 1, "rope_theta": 1e4, "codebook_dim_internal": codec["codebook_dim"] // 2}
    own |= {"vector_quantization_hidden_dim": codec["codebook_dim"], **codec}
    return {f"qwen3-tts-tokenizer.decoder.{key}": value for key, value in own.items()}


def _write(path: str, architecture: str, settings: dict[str, Any], shapes: Shapes, kind: str, eos: int) -> None:
    """As in its published files, matrices are in `kind`, and all else is in float32."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {str: writer.add_string, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](key, value)

    @functools.cache  # Tensors of one shape have the same values, though each has memory of its own once loaded.
    def values(shape: tuple[int, ...], own: gguf.GGMLQuantizationType, is_gain: bool) -> np.ndarray:
        scale = 0.02 if len(shape) == 1 else 0.5 * math.prod(shape[1:]) ** -0.5
        return gguf.quants.quantize(np.random.default_rng(0).standard_normal(shape, np.float32) * scale + is_gain, own)

    for name, shape in shapes:
        own = gguf.GGMLQuantizationType[kind if len(shape) == 2 and not name.endswith("codebook") else "F32"]
        tensor = values(shape, own, name.endswith("norm.weight"))
        if name == "talker.codec_head.weight":
            tensor = tensor.copy()
            tensor[eos] = 0  # a logit of 0 is never in the top 50
        writer.add_tensor(name, tensor, raw_dtype=own)
    save(writer)


def load(dims: dict[str, Any], kind: str) -> Generate:
    talker, codec = dims["config"]["talker_config"], dims["speech_tokenizer/config"]["decoder_config"]
    eos = talker["codec_eos_token_id"]
    os.environ["QWENTTS_CPU_FLASH_ATTN"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        paths = f"{folder}/talker.gguf", f"{folder}/codec.gguf"
        _write(paths[0], "qwen3-tts", _talker_settings(talker), _talker_shapes(talker), kind, eos)
        shapes = ((f"tok_dec.{name}", shape) for name, shape in _codec_shapes(codec))
        _write(paths[1], "qwen3-tts-tokenizer", _codec_settings(codec), shapes, kind, eos)
        engine = qwentts_cpp_cpu.QwenTTS(*paths, cpu_threads=len(os.sched_getaffinity(0)))
    engine.set_log_callback(lambda *message: None)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        """One after another. On a CPU, the library's own batching is no faster, and takes 900 MB for each request."""
        texts = ["".join(_LETTERS[token % len(_LETTERS)] for token in prompt) for prompt in prompts]
        return [len(engine.synthesize(text=text, speaker="serena", max_new_tokens=count)[0]) // 1920 for text in texts]

    return generate
