"""The MTP head's drafts leave the codes and the audio as they are."""

import numpy as np
import pytest

from omnirun import Request
from omnirun.errors import ConfigError
from tests.helpers.support import DATA, TINY_TTS, assert_idle, build, in_mode, load

FIXED = "runner.speculation.adaptive=false"
PROJECTED = DATA / "qwen3_tts" / "voice_design" / "checkpoint"  # its head is narrower than its talker
CRAMPED = "scheduler.max_batch=3", "cache.block_size=4", "cache.num_blocks=16"


@pytest.mark.parametrize(
    ("path", "dtype", "settings", "mode"),
    [
        (TINY_TTS, "float32", ["runner.speculation.head_drafts=1", FIXED], "kernels"),
        (TINY_TTS, "bfloat16", ["runner.speculation.head_drafts=40", FIXED], "kernels"),
        (TINY_TTS, "float32", ["runner.speculation.head_drafts=3"], "kernels"),
        (PROJECTED, "float32", ["runner.speculation.head_drafts=3", FIXED], "kernels"),
        (PROJECTED, "bfloat16", ["runner.speculation.head_drafts=3", FIXED], "kernels"),
        ("bundled:demo_voice", "bfloat16", ["runner.speculation.head_drafts=3", FIXED], "kernels"),
        in_mode(TINY_TTS, "bfloat16", ["runner.speculation.head_drafts=3"], "compiled", slow=True),
    ],
)
def test_drafts_change_no_code_and_no_sample(path, dtype, settings, mode):
    settings_of_the_head = {"temperature": 0}, {"temperature": 0.9, "top_k": 20}, {"top_p": 0.8}, None
    requests = [
        Request(text="Hello there.", seed=seed, max_tokens=20, ignore_eos=True, mtp=mtp, export=["codes"])
        for seed, mtp in enumerate(settings_of_the_head)
    ]
    common = f"model.dtype={dtype}", *CRAMPED
    expected = load("ar_mtp", path, *common, mode=mode).generate(requests)
    assembly = build("ar_mtp", path, *common, *settings, mode=mode)
    alone = assembly.engine.generate(requests[:1])
    for drafted, plain in zip(alone + assembly.engine.generate(requests), expected[:1] + expected, strict=True):
        assert drafted.tensors["codes"].tolist() == plain.tensors["codes"].tolist()
        np.testing.assert_array_equal(drafted.audio, plain.audio)
    counts = assembly.counts()
    assert 0 < counts["accepted_head_draft_tokens"] <= counts["head_draft_tokens"]
    assert counts["preemptions"]
    assert not counts["recompiles"]
    assert_idle(assembly.loop)


def test_it_needs_the_fused_decoder():
    with pytest.raises(ConfigError, match="fused decoder"):
        load("ar_mtp", TINY_TTS, "runner.speculation.head_drafts=2", mode="pytorch")
