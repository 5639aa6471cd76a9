"""The `pocket-tts` package with random weights: its stream of one segment, after a voice's state. It has no batches."""

import logging
import tempfile
import threading
from pathlib import Path
from typing import Any

import pocket_tts
import tokenizers
import torch
import yaml

from benchmarks.helpers.sides import Generate


def load(dims: dict[str, Any], quantize: bool) -> Generate:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    config = yaml.safe_load((Path(pocket_tts.__file__).parent / "config" / "english.yaml").read_text())
    del config["weights_path"], config["weights_path_without_voice_cloning"]
    table = config["flow_lm"]["lookup_table"]
    with tempfile.TemporaryDirectory() as folder:
        # Each token is spelled as its id.
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(table["n_bins"])}, "0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        table["tokenizer_path"] = f"{folder}/tokenizer.json"
        tokenizer.save(table["tokenizer_path"])
        path = Path(folder) / "english.yaml"
        path.write_text(yaml.safe_dump(config))
        model = pocket_tts.TTSModel.load_model(config=path, eos_threshold=torch.inf, quantize=quantize).eval()
        # A shipped voice needs no encoder, so this one is made of latents.
        frames = dims["voices"]["alba"] - 1
        model._encode_audio = lambda audio: torch.randn(1, frames, table["dim"])
        voice = model.get_state_for_audio_prompt(torch.randn(1, 24_000))

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        model._estimate_max_gen_len = lambda tokens: count
        made = []
        for prompt in prompts:
            text = " ".join(map(str, prompt))
            chunks = model._generate_audio_stream_short_text(voice, text, 0, copy_state=True, stop=threading.Event())
            made.append(sum(map(len, chunks)) // 1920)
        return made

    return generate
