"""Has a release write the files that every later version must read, and lists what is public in it.

    PYTHONPATH=RELEASE/src python tests/release/pin.py tests/data/release_0_1

RELEASE is a checkout of the release. Only `server_names` looks inside it.
"""

import contextlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import attrs
import yaml
from pin_inputs import REF_TEXT, write_inputs
from pinned import (
    EAGER,
    SPEECH_MODEL,
    TEXT_MODEL,
    TWO_MODELS,
    command,
    described,
    flattened,
    parameters,
    server,
    start,
    wait_for,
)
from release_client import CHAT, COMPLETIONS, SOCKET, SPEECH, VOICES, converse, http_client

import omnirun
import omnirun.parts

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
        write_json("answers.json", converse(folder).answers)
        write_json("public.json", {"python": python_names(), **command_line_names(), "server": server_names()})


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


def python_names():
    """Each name, with its parameters if it can be called."""
    names = {}
    for module in omnirun, omnirun.parts:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names[path] = parameters(value) if inspect.isfunction(value) or name in ("Request", "Result") else None
            for member, inner in own_members(value):
                names[f"{path}.{member}"] = parameters(inner) if inspect.isfunction(inner) else None
    # docs/parts.md does not promise these two.
    del names["omnirun.parts.RunnerContext.model"], names["omnirun.parts.RunnerContext.backend"]
    return names


def own_members(value):
    special = "__call__", "__enter__", "__exit__", "__iter__", "__next__", "__aiter__", "__anext__"
    for base in value.__mro__ if inspect.isclass(value) else ():
        if base.__module__.startswith("omnirun"):
            yield from ((name, x) for name, x in vars(base).items() if name in special or not name.startswith("_"))


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert command(*arguments) == 0
    return output.getvalue()


def command_line_names():
    def config(*overrides):
        return flattened(yaml.safe_load(printed("--cfg", *overrides)))

    conf = SOURCE.parents[1] / "conf"
    groups = {x.name: sorted(file.stem for file in x.glob("*.yaml")) for x in sorted(conf.glob("*/"))}
    presets = {name: config("+runner=ar", f"model={name}") for name in groups["model"]}
    return {
        "flags": re.findall(r"(?<![\w-])--?[a-z]+", printed("--help").partition("options:")[2].partition("\n\n")[0]),
        "groups": groups,
        "keys": {runner: config(f"+runner={runner}") for runner in groups["runner"]},
        "presets": {
            name: {key: value for key, value in values.items() if key.startswith("model.")}
            for name, values in presets.items()
        },
    }


def server_names():
    """In the words of `Client.used`."""
    from omnirun.serve import speech, speech_socket, text_fields, voices

    names = []
    for file in sorted(SOURCE.glob("serve/*.py")):
        source, prefix = file.read_text(), VOICES if file.stem == "voices" else ""
        for kind, path, methods in re.findall(r'@(?:app|router)\.(\w+)\("(.*?)"(.*)\)', source):
            names += [f"{method} {prefix}{path}" for method in re.findall(r'"(\w+)"', methods) or [kind.upper()]]
    source = inspect.getsource(speech_socket)
    names += [f"client sends {kind}" for kind in re.findall(r'case "(.+)":', source)]
    names += [f"server sends {kind}" for kind in sorted(set(re.findall(r'_send\("(.+?)"', source)))]
    for route, schema in {
        SPEECH: speech._Body,
        SOCKET: speech_socket._Config,
        VOICES: voices._Form,
        CHAT: text_fields.ChatFields,
        COMPLETIONS: text_fields.CompletionFields,
    }.items():
        names += [f"{route} field {field}" for field in schema.__struct_fields__]
    return names


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
