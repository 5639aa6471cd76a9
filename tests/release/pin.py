"""Has a release write the files that every later version must read, and notes what its server answers.

    PYTHONPATH=RELEASE/src python tests/release/pin.py tests/data/release_0_1

RELEASE is a checkout of the release.
"""

import contextlib
import json
import sys
from pathlib import Path

import attrs
from pin_inputs import REF_TEXT, write_inputs
from pinned import EAGER, SPEECH_MODEL, TEXT_MODEL, TWO_MODELS, command, described, server, start, wait_for
from release_client import VOICES, converse, http_client

import omnirun

SOURCE = Path(omnirun.__file__).parent
STORY = "+runner=ar_mtp", *SPEECH_MODEL, "input=story.jsonl"
JOBS = {
    "finished_speech": ("+runner=ar_mtp", *SPEECH_MODEL, "input=speech.jsonl", "output=finished_speech"),
    "finished_text": ("+runner=ar", *TEXT_MODEL, "input=text.jsonl"),  # in the folder that omnirun names
    "finished_omni": ("+runner=omni", *TWO_MODELS, "input=omni.jsonl", "output=finished_omni"),
    "finished_preset": (
        *("+runner=ar_mtp", "model=qwen3_tts_0_6b", "model.weights=random", "model.max_len=64"),
        *("text=Hello.", "request.max_tokens=1", "request.seed=1", "output=finished_preset"),
    ),
    "uninterrupted": (*STORY, "output=uninterrupted"),
    "half_finished": (*STORY, "scheduler.max_batch=1", "output=half_finished"),
}


def main(folder):
    print(f"Pinning omnirun {omnirun.__version__} from {SOURCE}")
    folder.mkdir()
    with contextlib.chdir(folder):
        save_voices(write_inputs(folder))
        write_json("jobs.json", {name: run_job(name, [*arguments, *EAGER]) for name, arguments in JOBS.items()})
        write_json("answers.json", converse(folder))


def write_json(name, value):
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


def save_voices(embedding):
    voice = "request.voice=recorded", "request.ref_audio=recording.wav", f"request.ref_text={REF_TEXT}"
    assert command("+runner=ar_mtp", "task=save_voice", "voices_dir=voices", *voice) == 0
    with server("+runner=ar_mtp", *SPEECH_MODEL, folder=".") as address, http_client(address()) as http:
        form = {"name": "embedded", "speaker_embedding": json.dumps(embedding), "speaker_description": "Noise."}
        http.post(VOICES, data=form).raise_for_status()


def run_job(name, arguments):
    process, written_to = start(*arguments, folder="."), Path(name)
    if name == "half_finished":
        wait_for(lambda: any(written_to.glob(".omnirun-partial/*/1.safetensors")), process)
        process.kill()
    status = process.wait()
    if name == "half_finished":
        assert len(list(written_to.glob(".omnirun-partial/*/*"))) == 2, "the kill came too late. Start again."
    if not written_to.exists():
        [written_to] = Path("outputs").iterdir()
        written_to.rename(name)  # git ignores outputs/
        Path("outputs").rmdir()
    results = [described(attrs.asdict(result, recurse=False)) for result in omnirun.read_results(name)]
    return {"arguments": arguments, "folder": str(written_to), "status": status, "results": results}


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
