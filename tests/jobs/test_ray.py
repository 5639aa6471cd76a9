"""Jobs and servers on a Ray cluster of their own, against one process."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import psutil
import pytest

from omnirun import Request, read_results
from omnirun.cli.main import main
from omnirun.parts import GumbelSampler
from omnirun.request.request import given_fields
from tests.helpers.mixed_requests import traffic
from tests.helpers.serving import read_until, samples, send, serve, until
from tests.helpers.support import TINY_TTS, arguments

pytestmark = pytest.mark.distributed


def actors(process, title):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child] * (title in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def test_a_killed_worker_loses_no_row(speech_engine, tmp_path):
    long = Request(text="Go on. " * 80, split="sentence", max_tokens=6, temperature=0, seed=1, export=["waveform"])
    requests = [long, *traffic("ar_mtp") * 8, Request(text="Hi", voice="nobody")]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(given_fields(request)) for request in requests))
    job = ["+runner=ar_mtp", *arguments("ar_mtp", TINY_TTS, "scheduler.max_batch=2", mode="kernels")]
    job += [f"input={tmp_path / 'in.jsonl'}", f"output={(out := tmp_path / 'out')}"]
    with subprocess.Popen(
        [sys.executable, "-m", "omnirun", *job, "ray.workers=2"], stderr=subprocess.DEVNULL
    ) as process:
        until(lambda: len(list(out.glob(".omnirun-partial/*/*"))) > 3 or process.poll() is not None, 600)
        for worker in actors(process, "ray::_Actor"):
            worker.kill()
    assert (process.returncode, json.loads((out / "metrics.json").read_text())["workers_lost"]) == (1, 2)

    *results, bad = read_results(out)
    assert "unknown voice" in bad.error
    for ours, right in zip(results, speech_engine.generate(requests[:-1]), strict=True):
        assert (ours.index, ours.token_ids, ours.tensors.keys()) == (right.index, right.token_ids, right.tensors.keys())
        np.testing.assert_allclose(ours.audio, right.audio, atol=2 / 32767, strict=True)
    assert main(job) == 1  # without Ray, it takes up the same folder
    assert json.loads((out / "metrics.json").read_text())["requests"] == 1


class Poisoned(GumbelSampler):
    def admit(self, slot, request):
        assert request.id != "1", "the device is gone"
        super().admit(slot, request)


@pytest.mark.slow
def test_a_row_that_breaks_every_worker_fails_alone(tiny_llama, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"token_ids": [5], "max_tokens": 40, "ignore_eos": true}\n' * 6)
    job = "+runner=ar", *arguments("ar", tiny_llama, mode="pytorch"), f"runner.sampler._target_={__name__}.Poisoned"
    job += f"input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out'}", "ray.workers=1"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-m", "omnirun", *job], env=environment).returncode == 1
    assert [(x.id, x.error[:22]) for x in read_results(tmp_path / "out") if x.error] == [
        ("1", "line 2: 3 workers died")
    ]


# A user's module that has the first worker to import it choose bfloat16, and the others float32.
UNEQUAL_PROCESSORS = """
import contextlib, os, ray
from omnirun.parts import GumbelSampler
from omnirun.system import machine

is_first = False
if ray.is_initialized():
    with contextlib.suppress(FileExistsError):
        os.mkdir("first")
        is_first = True
machine.has_bfloat16 = lambda device: is_first

class Noting(GumbelSampler):
    def admit(self, slot, request):
        with open("served.txt", "a") as file:
            print(is_first, file=file)
        super().admit(slot, request)
"""


@pytest.mark.slow
def test_workers_on_unequal_processors_run_a_job_in_one_dtype(tiny_llama, tmp_path):
    (tmp_path / "unequal.py").write_text(UNEQUAL_PROCESSORS)
    (tmp_path / "in.jsonl").write_text('{"token_ids": [5], "max_tokens": 2}\n' * 4)
    job = "+runner=ar", *arguments("ar", tiny_llama, "model.dtype=auto", mode="pytorch"), "input=in.jsonl", "output=out"
    job += "runner.sampler._target_=unequal.Noting", "ray.workers=2"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-m", "omnirun", *job], env=environment, cwd=tmp_path).returncode == 0
    assert (tmp_path / "first").exists()
    assert (tmp_path / "served.txt").read_text().split() == ["False"] * 4
    assert json.loads((tmp_path / "out" / "job.json").read_text())["dtype"] == "float32"


def test_replicas_serve_as_one_process_does_and_a_killed_one_hangs_no_client(speech_engine):
    [expected] = speech_engine.generate([Request(text="Hello.", seed=1, max_tokens=9, ignore_eos=True)])
    keys = "ray.workers=2", "request.ignore_eos=true", "request.max_tokens=9"
    with serve("ar_mtp", TINY_TTS, *keys, key="s3cret") as served, ThreadPoolExecutor(12) as pool:
        for reply in pool.map(lambda _: served.speak(), range(6)):
            np.testing.assert_allclose(samples(reply.content), expected.audio, atol=2 / 32767)
        assert httpx2.get(f"{served.url}/v1/models", trust_env=False).status_code == 401
        with served.socket() as socket:
            send(socket, "input.text", text="Hello.")
            send(socket, "input.done")
            assert len(read_until(socket, "session.done")[1]) == 44 + 9 * 3840
        family = psutil.Process(served.process.pid).children(recursive=True)
        listening = {x.laddr.ip for child in family for x in child.net_connections() if x.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        begun = []

        def listen(_):
            body = {"input": "On.", "response_format": "pcm", "max_new_tokens": 150}
            with served.http.stream("POST", "/v1/audio/speech", json=body) as reply:
                begun.append(reply.status_code)
                try:
                    return len(reply.read())
                except httpx2.RemoteProtocolError:
                    return "cut"

        endings = pool.map(listen, range(12))
        until(lambda: len(begun) == 12)
        actors(served.process, "ServeReplica")[0].kill()
        assert set(endings) == {150 * 3840, "cut"}
        assert served.speak().status_code == 200
        served.process.terminate()
        assert served.process.wait(120) == 0
        until(lambda: not any(child.is_running() and child.status() != "zombie" for child in family))
