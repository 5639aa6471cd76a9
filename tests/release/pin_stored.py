"""Has a release write the kinds of stored work that `pin.py` leaves out: takes, shards and an `output_file`.

    PYTHONPATH=RELEASE/src python tests/release/pin_stored.py tests/data/release_91ee38a

RELEASE is a checkout of the release. The models and the recording are those of the first release.
"""

import contextlib
import json
import sys
from pathlib import Path

import attrs
import torch
from pinned import EAGER, SPEECH_MODEL, described, start, wait_for
from safetensors.torch import save_file

import omnirun

TALKER = "+runner=ar_mtp", *SPEECH_MODEL, "request.voice=narrator", "request.max_tokens=2", "request.seed=1"
BOOK = *TALKER, "request.text_file=book.txt", "request.subtitles=srt", "request.paragraph_pause_s=0.05"
WRITER = "+runner=ar", "model.path=../release_0_1/text_model", "model.dtype=float32"
EMBEDDINGS = "request.export=[hidden]", "request.export_positions=last", "request.max_tokens=0"
OWN_PARTS = (
    "+runner.logits_processors.bias={_target_:stored_parts.Bias,weights:bias.safetensors}",
    "runner.audio_streamer._target_=stored_parts.Streamer",
)
JOBS = {
    "finished_book": (*BOOK, "request.export=[codes]"),  # in the folder that omnirun names
    "half_spoken": (*BOOK, "request.export=[codes]", "scheduler.max_batch=1", "output=half_spoken"),
    "finished_shards": (*WRITER, "input=prompts.csv", *EMBEDDINGS, "shard_mb=1", "output=finished_shards"),
    "finished_own_parts": (*TALKER, *OWN_PARTS, "input=lines.txt", "output=finished_own_parts"),
    "book.wav": (*BOOK, "output_file=book.wav"),
}

BOOK_TEXT = """\
The ferry left the harbour at dawn, and the gulls followed it as far as the lighthouse on the northern rock.

Nobody on board had slept, so the cook made coffee twice and carried it up to the deck in a dented tin pot.

By noon the island had come into view, low and green, with a row of white houses along its only beach.

A boy stood at the end of the pier and waved his cap until the captain answered him with the horn.

They unloaded flour, lamp oil and the letters of a whole winter, and took on wool and salted fish.

When the tide turned in the evening, the ferry went home again, slowly, with the wind against it all the way.
"""

PARTS = '''\
"""A user's own parts, one of which reads a file that its settings name."""

import attrs
from safetensors.torch import load_file

from omnirun.parts import ChunkedAudioStreamer


class Bias:
    def __init__(self, weights):
        self.bias = load_file(weights)["bias"]

    def __call__(self, logits, token_ids, request):
        return logits + self.bias


class Streamer(ChunkedAudioStreamer):
    @attrs.frozen(kw_only=True)
    class Config(ChunkedAudioStreamer.Config):
        label: str = "mine"
'''


def main(folder):
    print(f"Pinning omnirun from {Path(omnirun.__file__).parent}")
    folder.mkdir()
    with contextlib.chdir(folder):
        write_inputs()
        voice = "request.voice=narrator", "request.ref_audio=../release_0_1/recording.wav", "request.ref_text=Hello."
        assert start("+runner=ar_mtp", "task=save_voice", "voices_dir=voices", *voice, folder=".").wait() == 0
        jobs = {name: run_job(name, [*arguments, *EAGER]) for name, arguments in JOBS.items()}
        Path("jobs.json").write_text(json.dumps(jobs, indent=1) + "\n")


def write_inputs():
    Path("book.txt").write_text(BOOK_TEXT)
    Path("lines.txt").write_text("Good day.\nCome in.\n")
    Path("prompts.csv").write_text("id,text,topic\nsky,Why is it blue?,air\nsea,Why is it salt?,water\nsun,Why?,fire\n")
    Path("stored_parts.py").write_text(PARTS)
    save_file({"bias": torch.linspace(0, 1, 1152)}, "bias.safetensors")


def run_job(name, arguments):
    process, written_to = start(*arguments, folder="."), Path(name)
    if name == "half_spoken":
        wait_for(lambda: any(written_to.glob(".omnirun-takes/*/*")), process)
        process.kill()
        process.wait()
        assert not written_to.joinpath("0.wav").exists(), "the kill came too late. Start again."
    else:
        assert process.wait() == 0
    if not written_to.exists():
        [written_to] = Path("outputs").iterdir()
        written_to.rename(name)  # git ignores outputs/
        Path("outputs").rmdir()
    results = omnirun.read_results(name) if Path(name).is_dir() else []
    results = [described(attrs.asdict(result, recurse=False)) for result in results]
    return {"arguments": arguments, "folder": str(written_to), "results": results}


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
