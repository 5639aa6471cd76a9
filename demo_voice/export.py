"""Step 4: writes the trained voice in Qwen3-TTS's published layout."""

import argparse
import json
from pathlib import Path

from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from demo_voice.acoustic import load_acoustic
from demo_voice.batches import CONTROLS, SYMBOLS
from demo_voice.codec import CODEBOOK, GROUPS, Codec
from demo_voice.decoder_layout import CONFIG, RATE
from demo_voice.stack import EPS, HEAD_DIM, THETA
from demo_voice.talker import PREDICTOR, TALKER, TEXT_WIDTH, VOCAB, load_talker
from demo_voice.vocoder import decoder_weights

MERGES = [("â", "Ģ"), ("âĢ", "Ļ")]  # the bytes of a curly apostrophe become one token
# The role must be three tokens, and merges that spell "assistant" would also swallow letters of the text.
SPECIAL = {
    "<|endoftext|>": "pad",
    "<|im_start|>": "role",
    "<|im_end|>": "eos",
    "<|im_start|>assistan": "role",
    "<tts_pad>": "pad",
    "<tts_text_bos>": "bos",
    "<tts_text_eod>": "eos",
}
ALIASES = {";": ",", ":": ",", "!": ".", "?": ".", "âĢĻ": "'"}
SAMPLING = {
    "do_sample": True,
    "temperature": 0.3,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "subtalker_dosample": True,
    "subtalker_temperature": 0.3,
    "subtalker_top_k": 50,
    "subtalker_top_p": 1.0,
    "max_new_tokens": 1024,
    "non_streaming_mode": False,
}
LIMITS = {
    "notice": "This is a small, robotic demo voice. For a real one, add model=qwen3_tts_0_6b (a 2.5 GB download).",
    "only_layout": "incremental",
    "silent_characters": "[^A-Za-z\\s'\u2019,.;:!?\"-]",
}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_as(token: str) -> str:
    symbol = SPECIAL.get(token) or ALIASES.get(token) or token.lower()
    return symbol if symbol in SYMBOLS else " "


def write_tokenizer(folder: Path) -> list[str]:
    """Returns the tokens, in the order of their ids."""
    plain = [*sorted(ByteLevel.alphabet()), *map("".join, MERGES)]
    write_json(folder / "vocab.json", {token: i for i, token in enumerate(plain)})
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in MERGES), encoding="utf-8")
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "add_prefix_space": False,
            "bos_token": None,
            "unk_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "added_tokens_decoder": {
                i: {"content": t, **flags, "special": True} for i, t in enumerate(SPECIAL, len(plain))
            },
        },
    )
    write_json(folder / "preprocessor_config.json", {"processor_class": "Qwen3TTSProcessor", "padding_side": "left"})
    return [*plain, *SPECIAL]


def model_config(tokens: list[str]) -> dict[str, object]:
    control = {name: CODEBOOK + i for i, name in enumerate(CONTROLS)}
    shared = {
        "head_dim": HEAD_DIM,
        "rope_theta": THETA,
        "rms_norm_eps": EPS,
        "hidden_act": "silu",
        "attention_bias": False,
        "num_code_groups": len(GROUPS),
        "max_position_embeddings": 1024,
    }
    named = {
        "im_start": "<|im_start|>",
        "im_end": "<|im_end|>",
        "tts_pad": "<tts_pad>",
        "tts_bos": "<tts_text_bos>",
        "tts_eos": "<tts_text_eod>",
    }
    return {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": "0b6",
        "tts_model_type": "custom_voice",
        **{f"{name}_token_id": tokens.index(token) for name, token in named.items()},
        "talker_config": {
            "model_type": "qwen3_tts_talker",
            **TALKER._asdict(),
            **shared,
            "vocab_size": VOCAB,
            "text_hidden_size": TEXT_WIDTH,
            "text_vocab_size": len(tokens),
            "position_id_per_seconds": 13,
            "rope_scaling": {
                "interleaved": True,
                "mrope_section": [6, 5, 5],
                "rope_type": "default",
                "type": "default",
            },
            **{
                f"codec_{name}_id": control[name]
                for name in ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
            },
            "codec_eos_token_id": control["eos"],
            "codec_language_id": {"english": control["english"]},
            "spk_id": {"demo": control["demo"]},
            "spk_is_dialect": {"demo": False},
            "code_predictor_config": {
                "model_type": "qwen3_tts_talker_code_predictor",
                **PREDICTOR._asdict(),
                **shared,
                "vocab_size": CODEBOOK,
            },
        },
    }


def write_codec(folder: Path, codec: Codec, gain: Tensor) -> None:
    # The encoder has no weights and never runs, but the makers' loader builds one.
    encoder = {
        "hidden_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
        "num_filters": 2,
        "intermediate_size": 8,
        "upsample_groups": 8,
        "codebook_size": CODEBOOK,
    }
    config = {
        "architectures": ["Qwen3TTSTokenizerV2Model"],
        "model_type": "qwen3_tts_tokenizer_12hz",
        "input_sample_rate": RATE,
        "output_sample_rate": RATE,
        "decode_upsample_rate": 1920,
        "encode_downsample_rate": 1920,
        "decoder_config": CONFIG,
        "encoder_config": encoder,
    }
    weights = {f"decoder.{name}": tensor for name, tensor in decoder_weights(codec, gain).items()}
    save_file(weights, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    write_json(
        folder / "preprocessor_config.json",
        {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": RATE},
    )


def export(work: Path, folder: Path) -> None:
    acoustic, codec = load_acoustic(work)
    talker = load_talker(work, codec, len(acoustic.index))
    (folder / "speech_tokenizer").mkdir(parents=True, exist_ok=True)
    tokens = write_tokenizer(folder)
    write_json(folder / "config.json", model_config(tokens))
    write_json(folder / "generation_config.json", SAMPLING)
    write_json(folder / "omnirun.json", LIMITS)
    save_file(talker.published_weights([read_as(t) for t in tokens]), folder / "model.safetensors", {"format": "pt"})
    write_codec(folder / "speech_tokenizer", codec, acoustic.gain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder of steps 1 to 3")
    parser.add_argument("checkpoint", type=Path, help="the folder to write")
    args = parser.parse_args()
    export(args.work, args.checkpoint)


if __name__ == "__main__":
    main()
