"""Reads the CUDA code that Inductor generates for an H100, without a card. That code is never run."""

import json
import math
import os
import re
import subprocess
import sys

import pytest

from tests.helpers.support import HAS_GPU, ROOT, TINY_TTS, copy_checkpoint, edit_json

pytestmark = [pytest.mark.triton, pytest.mark.skipif(HAS_GPU, reason="the parity tests compile on the card itself")]

# The vocoder's largest signal at 64 x 8 frames, in float32: 1,920 time steps a frame, of 96 channels.
SIGNAL_BYTES = 64 * 8 * 1920 * 96 * 4


def generate(*arguments, cache):
    """The launches in a decode step by unit and kind, and each build's name and code."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "OMNIRUN_CACHE": str(cache), "SYMPY_CACHE_SIZE": "100000"}
    command = [sys.executable, "-m", "tests.helpers.count_launches", "--json", "+runner=ar_mtp", *arguments]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    report = json.loads(run.stdout)
    return report["launches"], report["code"]


def largest_buffer(code, rows, frames):
    """In bytes. Inductor calls the vocoder's first two open sizes u0 and u1."""
    sizes = []
    for shape, bits in re.findall(r"empty_strided_cuda\((\(.*?\)), \(.*\), torch\.b?float(\d+)\)", code):
        sizes.append(math.prod(eval(shape, {"u0": rows, "u1": frames})) * int(bits) // 8)
    return max(sizes)


def check_code(builds, *, fused=False):
    # The three decoders are the talker, the MTP head's and the codec's transformer.
    names = ["_run_sampler", "run_mtp_head", "run_stack", "run_stack", "run_stack", "run_vocoder"]
    if fused:  # the first two each have another build, for small batches
        names += ["run_stack", "run_stack"]
    assert sorted(name for name, _ in builds) == sorted(names)
    code = "\n".join(code for _, code in builds)
    ops = set(re.findall(r"= torch\.ops\.omnirun\.(\w+)", code))
    assert ops >= {"store_triton", "attend_triton", "store_and_attend_triton", "draw_triton"}
    assert not re.findall(r"extern_kernels\.bmm|\.item\(\)", code)
    # The only tensors on the host are the MTP passes' attention groups, of three numbers each.
    assert set(re.findall(r"empty_strided_cpu\((\(.*?\))", code)) <= {"(3, )", "(1, 3)"}
    assert not re.findall(r"empty_strided_cuda\(\(u\d+, \d+, \w+, (?:32|128)\)", code), "a KV cache is copied"

    vocoder = dict(builds)["run_vocoder"]
    assert SIGNAL_BYTES / 2 <= largest_buffer(vocoder, rows=64, frames=8) <= SIGNAL_BYTES
    assert set(re.findall(r"'xnumel': '(\w+)'", vocoder)) == {"i32"}


def test_a_small_talker(tmp_path):
    """Each decoder has one layer, and the vocoder has one block, whose signal is as large as the published last one."""
    folder = copy_checkpoint(TINY_TTS, tmp_path / "checkpoint")
    talker = json.loads((folder / "config.json").read_text())["talker_config"]
    talker["num_hidden_layers"] = talker["code_predictor_config"]["num_hidden_layers"] = 1
    edit_json(folder / "config.json", talker_config=talker)
    codec_path = folder / "speech_tokenizer" / "config.json"
    codec = json.loads(codec_path.read_text())["decoder_config"]
    codec.update(num_hidden_layers=1, upsampling_ratios=[2], upsample_rates=[960], decoder_dim=192)
    edit_json(codec_path, decoder_config=codec)

    sizes = "scheduler.max_batch=2", "compile.fused_products=false"
    launches, builds = generate(f"model.path={folder}", *sizes, cache=tmp_path)
    check_code(builds)
    # A layer has four products. It launches a KV write, attention over a split context, and the merge of the splits.
    # The last launch is the copy of its input, which does nothing unless that is exported.
    assert (launches["forward"]["extern"], launches["forward"]["triton"]) == (4, 3 + 1)
    # Each of 15 passes has a layer's products and its head's, and launches the short attention and the draw.
    assert (launches["MTP head"]["extern"], launches["MTP head"]["triton"]) == (15 * 5, 15 * 2)
    assert launches["head"] == {"eager": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("fused", "most_launches"), [(False, 1100), (True, 800)])
def test_the_published_size(fused, most_launches, tmp_path):
    overrides = "model=qwen3_tts_1_7b", "runner.capture.buckets=[1,2]", f"compile.fused_products={fused}"
    launches, builds = generate(*overrides, "--cubins", cache=tmp_path)
    check_code(builds, fused=fused)
    assert sum(sum(kinds.values()) for unit, kinds in launches.items() if unit != "codec") <= most_launches
