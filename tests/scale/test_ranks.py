"""Pipeline ranks under torchrun, against one process."""

import json
import re
import shlex
import signal
import subprocess
import sys

import httpx2
import psutil
import pytest
import soundfile
import torch

from omnirun import Request, read_results
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.config.schema import ModelConfig
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.registry import load_model
from omnirun.request.request import given_fields
from tests.helpers.mixed_requests import assert_same, traffic
from tests.helpers.omni_requests import GREEDY, sound
from tests.helpers.serving import serve, until
from tests.helpers.support import ROOT, TINY_BASE, TINY_TTS, arguments, load

pytestmark = pytest.mark.distributed

MANUAL = (ROOT / "docs" / "deployment.md").read_text().replace("\\\n", "")
VARIABLE, VALUE, OPTIONS = re.search(r"(\w+)=(\w+) torchrun --nproc-per-node 2 (.*) -m omnirun", MANUAL).groups()


@pytest.fixture(autouse=True)
def manuals_environment(monkeypatch):
    monkeypatch.setenv(VARIABLE, VALUE)


def torchrun(ranks):
    """The manual's command, as the arguments of `python -m`."""
    return "torch.distributed.run", f"--nproc-per-node={ranks}", *OPTIONS.split(), "-m"


def run_job(ranks, runner, path, requests, folder, *extra, mode="kernels"):
    (folder / "in.jsonl").write_text("\n".join(json.dumps(given_fields(request)) for request in requests))
    job = *arguments(runner, path, *extra, mode=mode), f"input={folder / 'in.jsonl'}", f"output={folder / 'out'}"
    command = sys.executable, "-m", *torchrun(ranks), "omnirun", f"+runner={runner}", f"ranks.count={ranks}", *job
    run = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (run.returncode, "Traceback" in run.stderr) == (0, False), run.stderr[-3000:]
    return read_results(folder / "out"), json.loads((folder / "out" / "metrics.json").read_text())


@pytest.mark.parametrize("mode", ["kernels", pytest.param("compiled", marks=pytest.mark.slow)])
def test_three_ranks_give_the_tokens_and_every_layers_states(make_text_model, tmp_path, mode):
    _, path = make_text_model("qwen3", num_hidden_layers=4, tie_word_embeddings=True)
    embeddings = torch.randn(15, 48, generator=torch.Generator().manual_seed(0)).tolist()
    own = {"max_tokens": 12, "temperature": 0, "export": [f"hidden.{layer}" for layer in range(5)]}
    requests = [*traffic("ar"), Request(prompt_embeds=embeddings, **own), Request(token_ids=[7, 8, 9] * 5, **own)]
    tight = "scheduler.max_step_tokens=12", "cache.block_size=4", "cache.num_blocks=12", "runner.drafter.max_tokens=3"
    results, metrics = run_job(3, "ar", path, requests, tmp_path, *tight, mode=mode)
    assert_same(results, load("ar", path).generate(requests))
    assert (metrics["preemptions"] > 0, metrics["draft_tokens"] > 0, metrics["recompiles"]) == (True, True, 0)


@pytest.mark.parametrize("runner", ["ar_mtp", pytest.param("omni", marks=pytest.mark.slow)])
def test_two_ranks_speak(runner, tiny_omni, tmp_path):
    soundfile.write(recording := str(tmp_path / "a.wav"), sound(2.5), 16_000, "FLOAT")
    fields = (
        {"audio": recording, **GREEDY}
        if runner == "omni"
        else {"ref_audio": recording, "ref_text": "Me.", "max_tokens": 9}
    )
    requests = [Request(**{"text": "Hi " * n, "seed": n, **fields, "export": ["codes", "waveform"]}) for n in (1, 4)]
    path = tiny_omni.folder if runner == "omni" else TINY_BASE
    results, _ = run_job(2, runner, path, requests, tmp_path, "scheduler.overlap=true")
    for ours, right in zip(results, load(runner, path).generate(requests), strict=True):
        assert ours.token_ids == right.token_ids
        torch.testing.assert_close(ours.tensors, right.tensors, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_ranks_end_with_a_job_that_has_nothing_to_do_and_refuse_to_differ(tiny_llama, tmp_path):
    job = "+runner=ar", *arguments("ar", tiny_llama, mode="pytorch"), "request.token_ids=[5]", f"output={tmp_path}"
    assert main(job) == 0
    options = {"capture_output": True, "text": True, "timeout": 300}
    run = subprocess.run([sys.executable, "-m", *torchrun(2), "omnirun", *job, "ranks.count=2"], **options)
    assert (run.returncode, "Nothing to do" in run.stderr) == (0, True)
    own = shlex.join([sys.executable, "-m", "omnirun", *job, "overwrite=true", "ranks.count=2"])
    own += " cache.block_size=1$RANK"
    run = subprocess.run([sys.executable, "-m", *torchrun(2)[:-1], "--no-python", "sh", "-c", own], **options)
    assert (run.returncode, "the ranks differ" in run.stderr) == (1, True)


def test_a_rank_holds_only_its_own_part():
    config = ModelConfig(**compose(["+runner=ar_mtp", f"model.path={TINY_BASE}"])["model"])
    cpu, meta = (Backend(device=torch.device(name), dtype=torch.float32) for name in ("cpu", "meta"))
    for own, embeds in (range(1), True), (range(1, 2), False):
        model = load_model(
            config,
            Backend(device=meta.device, dtype=meta.dtype, shard=LayerShard(lambda _, own=own: own, cpu)),
            has_mtp_head=True,
        )
        [layer] = model.backbone.modules
        codec_state = model.speech.codec.new_state(1, 1)  # It is made beside the codec's weights.
        others = model.head.weight, model.speech.mtp.heads[0].weight, *codec_state.per_slot()
        assert (layer.qkv.weight.is_cpu, model.embed.tables[0].is_cpu) == (True, embeds)
        assert ({x.is_meta for x in others}, model.speech.conditioner) == ({True}, None)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_ranks_listen_only_on_loopback_and_losing_one_hangs_no_client(how):
    keys = "ranks.count=2", "ranks.timeout_s=3", "request.ignore_eos=true"
    with serve("ar_mtp", TINY_TTS, *keys, launcher=torchrun(2)) as served:
        ranks = {child.environ()["RANK"]: child for child in psutil.Process(served.process.pid).children()}
        processes = psutil.Process(served.process.pid), *ranks.values()
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert len(served.speak(max_new_tokens=5).content) == 5 * 3840
        body = {"input": "On.", "max_new_tokens": 2000, "stream": True}
        with served.http.stream("POST", "/v1/audio/speech", json=body) as reply:
            ranks["1"].send_signal(how)
            assert b'"speech.audio.error"' in reply.read().splitlines()[-2]
        try:
            assert served.speak().status_code == 503
        except httpx2.TransportError:  # torchrun has stopped the others
            assert how == signal.SIGKILL
        if how == signal.SIGKILL:
            until(lambda: served.process.poll() is not None and not ranks["0"].is_running())
