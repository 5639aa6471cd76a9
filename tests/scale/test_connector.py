"""Encoding, prefill and decode in engines of their own, against one engine that does all three."""

import json
import os
import subprocess
import sys

import attrs
import pytest
import soundfile
import torch

from omnirun import ConfigError, Request, read_results
from tests.helpers.mixed_requests import assert_same
from tests.helpers.omni_requests import GREEDY, sound
from tests.helpers.support import TINY_BASE, arguments, assert_idle, build, copy_checkpoint, in_mode, load

pytestmark = pytest.mark.distributed


def connected(runner, path, role, folder, *extra, mode="pytorch"):
    return build(runner, path, f"connector.role={role}", f"connector.path={folder}", *extra, mode=mode)


def transfers(assembly):
    return {name.removeprefix("transfers_"): n for name, n in assembly.counts().items() if "transfers" in name and n}


def rows_fed(assembly, monkeypatch):
    counts, execute = [], assembly.loop.runner.execute_model
    monkeypatch.setattr(
        assembly.loop.runner,
        "execute_model",
        lambda plan: (counts.extend(plan.num_scheduled_tokens.values()), execute(plan)),
    )
    return counts


def prompts():
    embeddings = torch.randn(21, 48, generator=torch.Generator().manual_seed(0))
    own = {"max_tokens": 6, "ignore_eos": True, "temperature": 1, "seed": 1, "repetition_penalty": 1.5}
    return [
        Request(token_ids=list(range(3, 40)), **own),
        Request(token_ids=list(range(3, 70)), export=["hidden"], export_positions="last", **own),
        Request(prompt_embeds=embeddings, logprobs=1, **own),
    ]


@pytest.mark.parametrize("mode", ["kernels", in_mode("graphs")])
def test_a_prompt_is_not_computed_again_whatever_the_block_sizes(tiny_llama, tmp_path, monkeypatch, mode):
    sender = connected(
        "ar", tiny_llama, "prefill", tmp_path, "cache.block_size=5", "scheduler.max_step_tokens=16", mode=mode
    )
    assert [(x.token_ids, x.error) for x in sender.engine.generate(prompts())] == [([], None)] * 3
    receiver = connected("ar", tiny_llama, "decode", tmp_path, mode=mode)
    fed = rows_fed(receiver, monkeypatch)
    assert_same(receiver.engine.generate(prompts()), load("ar", tiny_llama).generate(prompts()))
    assert (transfers(sender), transfers(receiver), set(fed)) == ({"sent": 3}, {"received": 3}, {1})
    assert_idle(sender.loop)
    assert_idle(receiver.loop)


def test_two_processes_clone_a_voice_and_the_codecs_state_travels(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "me.wav", sound(1.5), 16_000, "FLOAT")
    own = {"ref_audio": str(tmp_path / "me.wav"), "ref_text": "Me.", "seed": 2, "max_tokens": 8, "export": ["codes"]}
    rows = [{"text": "Hello there.", **own}, {"text": "One. Two.", "split": "sentence", **own}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = (
        *arguments("ar_mtp", TINY_BASE, mode="kernels"),
        f"input={tmp_path / 'in.jsonl'}",
        f"output={tmp_path / 'out'}",
    )
    role = "connector.role=prefill", f"connector.path={tmp_path / 'kv'}"
    subprocess.run(
        [sys.executable, "-m", "omnirun", "+runner=ar_mtp", *job, *role],
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "3"},
    )
    assert [(x.finish_reason, x.audio) for x in read_results(tmp_path / "out")] == [("length", None), ("stop", None)]

    receiver, requests = (
        connected("ar_mtp", TINY_BASE, "decode", tmp_path / "kv", "cache.prefix=false", mode="kernels"),
        [Request(**x) for x in rows],
    )
    fed, codec = rows_fed(receiver, monkeypatch), receiver.loop.runner.context.model.speech.codec
    starts, decode = [], codec.decode
    monkeypatch.setattr(codec, "decode", lambda *given: (starts.extend(given[0].starts.tolist()), decode(*given))[1])
    monkeypatch.setattr(codec, "prefill", lambda *_: pytest.fail("the recording went through the codec again"))
    assert_same(receiver.engine.generate(requests), load("ar_mtp", TINY_BASE).generate(requests))
    assert (set(fed), min(starts), transfers(receiver).keys()) == ({1}, 19, {"received"})


def test_audio_is_encoded_by_an_engine_without_layers(tiny_omni, tmp_path, monkeypatch):
    request = Request(text="What?", audio=(sound(4.5), 16_000), **GREEDY)
    encoder = connected("ar", tiny_omni.folder, "encode", tmp_path, "scheduler.max_step_tokens=16")
    assert encoder.engine.generate([attrs.evolve(request, export=None, talker=None)])[0].error is None
    assert (transfers(encoder), encoder.loop.runner.context.model.backbone.modules) == ({"sent": 3}, ())

    receiver = connected("omni", tiny_omni.folder, "decode", tmp_path)
    expected = load("omni", tiny_omni.folder).generate([request])
    encoder_class = type(receiver.loop.runner.context.model.encoder)
    monkeypatch.setattr(encoder_class, "__call__", lambda *_: pytest.fail("the audio was encoded again"))
    assert_same(receiver.engine.generate([request]), expected)
    assert transfers(receiver) == {"received": 3}


@pytest.mark.parametrize(
    ("fault", "count", "said"),
    [
        ("missing", "missed", "no engine has prefilled"),
        ("truncated", "failed", "cannot be read"),
        ("flipped", "failed", "is damaged"),
        ("swapped", "failed", "is damaged"),
        ("dtype", "failed", "another model.dtype"),
        ("checkpoint", "failed", "another checkpoint"),
    ],
)
def test_a_bad_transfer_is_reported_and_recomputed(tiny_llama, text_engine, tmp_path, caplog, fault, count, said):
    folder, source = tmp_path / "kv", copy_checkpoint(tiny_llama, tmp_path / "copy")
    if fault == "checkpoint":
        weights = (source / "model.safetensors").read_bytes()
        (source / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    connected("ar", source, "prefill", folder, *["model.dtype=bfloat16"] * (fault == "dtype")).engine.generate(
        prompts()[:2]
    )
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    for (path, own), other in zip(contents.items(), reversed(contents.values()), strict=True):
        changed = {"truncated": own[:-9], "flipped": own[:-1] + bytes([own[-1] ^ 1]), "swapped": other}
        path.unlink() if fault == "missing" else path.write_bytes(changed.get(fault, own))
    receiver = connected("ar", tiny_llama, "decode", folder, "cache.prefix=false")
    assert_same(receiver.engine.generate(prompts()[:2]), text_engine.generate(prompts()[:2]))
    assert (transfers(receiver), said in caplog.text) == ({count: 2}, True)


def test_a_send_that_fails_is_an_error_and_the_folder_keeps_to_its_size(tiny_llama, tmp_path):
    sender = connected("ar", tiny_llama, "prefill", folder := tmp_path / "kv", "connector.max_mb=1")
    (folder / "notes.txt").write_text("mine")
    sender.engine.generate(Request(token_ids=[n] * 250) for n in range(3, 23))
    sizes = [path.stat().st_size for path in folder.glob("*.safetensors")]
    assert (2**20 - max(sizes) < sum(sizes) <= 2**20, (folder / "notes.txt").exists()) == (True, True)
    folder.rename(tmp_path / "gone")
    assert "could not be written" in sender.engine.generate(prompts()[:1])[0].error
    assert transfers(sender) == {"sent": 20, "failed": 1}
    with sender.engine.open(Request(token_ids=[5])) as live:
        assert "connector.role=decode" in next(live).error


def test_transfers_are_private_and_another_users_are_not_trusted(tiny_llama, tmp_path, monkeypatch, caplog):
    folder = tmp_path / "kv"
    connected("ar", tiny_llama, "prefill", folder).engine.generate(prompts()[:1])
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    receiver = connected("ar", tiny_llama, "decode", folder)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    [result] = receiver.engine.generate(prompts()[:1])
    assert (result.error, transfers(receiver), "another user" in caplog.text) == (None, {"failed": 1}, True)


def test_half_a_config_is_refused(tiny_llama, tmp_path):
    for keys, cause in {
        ("connector.role=decode",): "go together",
        ("connector.role=encode", f"connector.path={tmp_path}"): "needs a model that listens",
        ("connector.role=decode", f"connector.path={tiny_llama / 'config.json'}"): "cannot be used",
        ("ranks.count=2",): "torchrun --nproc-per-node 2",
        ("ray.workers=2",): "load makes one engine",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            load("ar", tiny_llama, *keys)


def test_one_process_imports_none_of_it(tiny_llama):
    script = f"""
import sys, omnirun.cli.main
omnirun.load("ar", *{arguments("ar", tiny_llama, mode="pytorch")}).generate([omnirun.Request(token_ids=[1])])
unwanted = "ray fastapi omnirun.scale omnirun.jobs.cluster"
assert sys.modules.keys().isdisjoint(unwanted.split())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
