"""The published Qwen3-TTS checkpoints, as far as their configs, tensor lists and vocabulary can stand for them."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers

from omnirun import ConfigError, Request
from omnirun.config.compose import compose
from omnirun.config.schema import ModelConfig
from omnirun.models.codecs.qwen3.spec import CodecSpec
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import (
    BaseCodecSpec,
    BaseSpec,
    GenerationSpec,
    Limits,
    TTSSpec,
)
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.loading.weights import FileWeights
from omnirun.models.registry import load_model
from tests.helpers.support import REFERENCE, copy_checkpoint, needs_reference

pytestmark = needs_reference

PUBLISHED = REFERENCE / "published"
MODELS = ["0.6B-Base", "0.6B-CustomVoice", "1.7B-Base", "1.7B-CustomVoice", "1.7B-VoiceDesign"]
SHAPES_ONLY = Backend(device=torch.device("meta"), dtype=torch.bfloat16)
TEXTS = [
    "Hello, it's me.",
    "My iPhone plays YouTube; McDonald's doesn't.",
    "I'VE paid $1,234.50 on 2026-01-02!!",
    "其实我真的有发现，我是一个特别善于观察别人情绪的人。",
    "Cafe\u0301, naïve, Straße, Ελληνικά, русский, 한국어, こんにちは 🙂",
    "  two  spaces\tand a tab ",
    "one line\nanother\r\n\r\na third\u2028* * * [/x]",
    "\nafter a line break",
    "ends with one\n",
]


def listed(path):
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return {name: (dtype, [int(n) for n in shape.split(",") if n]) for name, dtype, shape in rows}


def write_hollow(path, tensors):
    """A valid safetensors file of zeros, which takes no disk space."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)


def rebuild(name, tmp_path):
    folder = copy_checkpoint(PUBLISHED / f"Qwen3-TTS-12Hz-{name}", tmp_path / name)
    for file in ("vocab.json", "merges.txt"):
        shutil.copyfile(PUBLISHED / "text_tokenizer" / file, folder / file)
    talker, codec = listed(folder / "tensors.tsv"), listed(PUBLISHED / "speech_tokenizer_tensors.tsv")
    write_hollow(folder / "model.safetensors", talker)
    write_hollow(folder / "speech_tokenizer" / "model.safetensors", codec)
    return folder, talker, codec


@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_is_used_or_known_to_be_spare(name, tmp_path, monkeypatch):
    folder, talker, codec = rebuild(name, tmp_path)
    taken, take = set(), FileWeights.take
    monkeypatch.setattr(FileWeights, "take", lambda self, key, shape: taken.add(key) or take(self, key, shape))
    load_model(ModelConfig(path=str(folder)), SHAPES_ONLY, has_mtp_head=True)

    # A Base checkpoint encodes with 16 of its 32 codebooks, and never decodes with them.
    spare = r"encoder\.quantizer\..*(output_proj|initialized|layers\.(1[5-9]|[23]\d)\.).*"
    unused = {key for key in codec if re.fullmatch(spare if "Base" in name else r"encoder\..*", key)}
    unused |= {f"decoder.quantizer.rvq_{part}.input_proj.weight" for part in ("first", "rest")}
    assert taken == (talker | codec).keys() - unused


@pytest.mark.parametrize(
    ("file", "stray"), [("", "talker.model.layers.28.mlp.up_proj.weight"), ("speech_tokenizer", "decoder.x_encoder.y")]
)
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, file, stray):
    folder, talker, codec = rebuild("0.6B-CustomVoice", tmp_path)
    write_hollow(folder / file / "model.safetensors", {**(codec if file else talker), stray: ("BF16", [2])})
    with pytest.raises(ConfigError, match=stray):
        load_model(ModelConfig(path=str(folder)), SHAPES_ONLY, has_mtp_head=True)


@pytest.mark.parametrize("name", ["0.6B-CustomVoice", "1.7B-CustomVoice", "1.7B-VoiceDesign"])
def test_prompts_hold_the_ids_of_the_makers_tokenizer(name, tmp_path):
    folder, *_ = rebuild(name, tmp_path)
    checkpoint = find_checkpoint(ModelConfig(path=str(folder)), with_weights=False)
    spec = checkpoint.read("config", TTSSpec)
    prompter = TalkerPrompter(spec, Limits(), SpeechTokenizer(checkpoint), max_frames=100)
    theirs = transformers.Qwen2Tokenizer.from_pretrained(folder)

    for text in TEXTS:
        # The makers tokenize a whole chat turn, then slice the role and the text out of it.
        turn = theirs.encode(f"<|im_start|>assistant\n{text}<|im_end|>\n<|im_start|>assistant\n")
        given = text if name.startswith("1.7B") else None  # the 0.6B cannot follow any, so they are refused
        instructions = theirs.encode(f"<|im_start|>user\n{text}<|im_end|>\n") if given else []
        ids = prompter(Request(text=text, instructions=given, text_layout="whole")).rows[:, -1].tolist()
        assert ids[ids.index(spec.tts_bos_token_id) + 1 : ids.index(spec.tts_eos_token_id)] == turn[3:-5]
        if not text.startswith("\n"):  # there, the makers' role ends in a token for two line breaks
            assert ids[: ids.index(spec.tts_pad_token_id)] == instructions + turn[:3]


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("0_6b", "0.6B-CustomVoice"),
        ("1_7b", "1.7B-CustomVoice"),
        ("1_7b_design", "1.7B-VoiceDesign"),
        ("0_6b_base", "0.6B-Base"),
        ("1_7b_base", "1.7B-Base"),
    ],
)
def test_random_weights_have_the_published_dimensions(preset, name):
    tree = compose(["+runner=ar_mtp", f"model=qwen3_tts_{preset}", "model.weights=random"])
    assert tree["model"]["path"] == f"Qwen/Qwen3-TTS-12Hz-{name}"
    ours = find_checkpoint(ModelConfig(**tree["model"]), with_weights=False)
    theirs = find_checkpoint(ModelConfig(path=str(PUBLISHED / f"Qwen3-TTS-12Hz-{name}")), with_weights=False)

    def sizes(spec):
        return spec.hidden_size, spec.intermediate_size, spec.num_hidden_layers, spec.num_attention_heads, spec.kv_heads

    def describe(checkpoint):
        talker = checkpoint.read("config", TTSSpec).talker_config
        codec = checkpoint.read("speech_tokenizer/config", CodecSpec).decoder_config
        predictor = talker.code_predictor_config
        return (
            [(*sizes(spec), spec.head_size) for spec in (talker, predictor, codec)],
            (talker.vocab_size, predictor.vocab_size, talker.text_hidden_size, talker.num_code_groups),
            (codec.codebook_dim, codec.latent_dim, codec.decoder_dim, codec.sliding_window),
            (codec.upsample_rates, codec.upsampling_ratios),
            checkpoint.read("generation_config", GenerationSpec),
            checkpoint.read("speech_tokenizer/config", BaseCodecSpec),
            "Base" in name and checkpoint.read("config", BaseSpec),
        )

    assert describe(ours) == describe(theirs)
