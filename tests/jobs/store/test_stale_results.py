"""A job trusts no result that is spoiled, stale or cut off."""

import hashlib
import importlib
import json
import os
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest
import soundfile

import omnirun
from omnirun.audio.audio_file import ENCODINGS, write_audio
from omnirun.cli.main import main
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.jobs import engines
from omnirun.jobs.store import integrity
from omnirun.system import machine
from tests.helpers.job_folders import SPEECH, after_chunks, wait_for_records, with_large_file, write_rows
from tests.helpers.reference_audio import recording
from tests.helpers.support import arguments
from tests.helpers.sweep_points import replace_processes

OUT = Path("out")
LINES = "input=in.txt", "output=out"
SCRATCH = shutil.ignore_patterns(".omnirun-partial")
BOOK = "request.text_file=book.txt"
FAVOUR = "+runner.logits_processors.mine={_target_:tests.helpers.file_parts.Favour,files:[%s],trace:trace.txt}"
STREAMER = "runner.audio_streamer._target_=tests.helpers.file_parts.Streamer"
REGISTERS = """
import transformers

class NotedConfig(transformers.LlamaConfig):
    model_type = "noted"

class Noted(transformers.LlamaForCausalLM):
    config_class = NotedConfig

transformers.AutoConfig.register("noted", NotedConfig, exist_ok=True)
transformers.AutoModelForCausalLM.register(NotedConfig, Noted, exist_ok=True)
"""


@pytest.fixture(scope="module")
def assemblies():
    return {}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, assemblies):
    """Commands that have the same engine config share the engine, unless it has a logits processor."""
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("One.\nTwo.\n")
    Path("book.txt").write_text("One.\n\nTwo.\n")
    Path("trace.txt").write_text("An earlier job's.\n")
    assemble = engines.assemble

    def shared(config, *given, **options):
        if config.logits_processors or config.model.dtype == "auto" or repr(config) not in assemblies:
            assemblies[repr(config)] = assemble(config, *given, **options)
        return assemblies[repr(config)]

    monkeypatch.setattr(engines, "assemble", shared)


def metrics():
    return json.loads((OUT / "metrics.json").read_text())


def zero_the_middle(path):
    """It keeps the file's size and its time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8] = bytes(8)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("0.wav", lambda path: os.truncate(path, 100)),
        ("0.wav", zero_the_middle),
        ("0.safetensors", zero_the_middle),
        ("0.srt", lambda path: os.truncate(path, 10)),
    ],
)
def test_a_spoiled_file_is_not_read_and_is_made_again(name, spoil):
    command = [*SPEECH, *LINES, "request.export=[waveform]", "request.subtitles=srt"]
    assert main(command) == 0
    [before, _], size = omnirun.read_results(OUT), (OUT / name).stat().st_size
    spoil(OUT / name)
    with pytest.raises(omnirun.ConfigError, match=f"{name} is damaged"):
        omnirun.read_results(OUT)
    assert (main(command), metrics()["requests"], (OUT / name).stat().st_size) == (0, 1, size)
    [after, _] = omnirun.read_results(OUT)
    np.testing.assert_allclose(after.audio, before.audio, atol=2**-14)
    np.testing.assert_allclose(after.tensors["waveform"], before.tensors["waveform"], atol=1e-5)


def test_a_warm_rerun_reads_no_result_and_a_touched_one_is_kept(monkeypatch, capsys):
    assert main([*SPEECH, *LINES]) == 0
    os.utime(OUT / "results.jsonl", ns=(0, (OUT / "results.jsonl").stat().st_mtime_ns + 1))  # a coarse clock's tie
    digest, read = hashlib.file_digest, []

    def noting(file, kind):
        read.extend([file.name] if str(file.name).endswith(".wav") else [])
        return digest(file, kind)

    monkeypatch.setattr(hashlib, "file_digest", noting)
    assert (main([*SPEECH, *LINES]), read) == (0, [])
    os.utime(OUT / "1.wav", (0, 0))
    assert (main([*SPEECH, *LINES]), read) == (0, ["out/1.wav"])
    assert capsys.readouterr().err.count("Nothing to do") == 2


def test_a_result_that_the_user_has_edited_is_set_aside_and_not_lost(capsys):
    assert main([*SPEECH, *LINES]) == 0
    soundfile.write(OUT / "0.wav", *recording(0))
    edited = (OUT / "0.wav").read_bytes()
    assert (main([*SPEECH, *LINES]), metrics()["requests"]) == (0, 1)
    [kept] = (OUT / ".omnirun-changed").iterdir()
    assert kept.read_bytes() == edited
    assert f"is kept as {kept}" in capsys.readouterr().err


@pytest.mark.parametrize("audio_format", ENCODINGS)
def test_audio_without_a_checksum_is_known_to_be_cut_short(audio_format):
    path, samples = Path(f"a.{audio_format}"), np.random.default_rng(0).normal(0, 0.1, 72_000).astype(np.float32)
    write_audio(path, [samples], len(samples), 24_000, audio_format)
    assert integrity.is_well_formed(path)
    for share in 0.95, 0.5, 0.01, 0:
        os.truncate(path, int(share * path.stat().st_size))
        assert not integrity.is_well_formed(path)


def test_a_spoiled_take_is_spoken_again(capsys):
    command = [*SPEECH, BOOK, "output_file=a.wav"]
    assert main(command) == 0
    before, _ = soundfile.read("a.wav")
    zero_the_middle(next(Path().rglob("*.safetensors")))
    assert main(command) == 0
    assert "kept 1 of 2 segments" in capsys.readouterr().err
    np.testing.assert_allclose(soundfile.read("a.wav")[0], before, atol=2**-14)


def test_a_refitted_file_of_a_part_makes_another_job(capsys):
    weights, command = Path("fit/weights.bin"), [*SPEECH, FAVOUR % "fit", "input=in.txt"]
    weights.parent.mkdir()
    weights.write_text("5")
    assert (main(command), main(command)) == (0, 0)
    assert "Nothing to do" in capsys.readouterr().err  # although the part has written to its trace
    [first] = Path("outputs").iterdir()
    weights.write_text("6")
    assert main([*command, f"output={first}"]) == 2
    assert "from before fit/weights.bin changed" in capsys.readouterr().err
    assert (main(command), main(command)) == (0, 0)
    assert sorted(omnirun.read_results(x)[0].token_ids[0] for x in Path("outputs").iterdir()) == [5, 6]


def test_a_file_that_a_part_writes_does_not_bar_resuming_after_a_kill(monkeypatch):
    Path("token.txt").write_text("5")
    command = [*SPEECH, FAVOUR % "token.txt", "input=in.txt"]
    after_chunks(monkeypatch, 1, lambda: (wait_for_records(OUT, 1), shutil.copytree(OUT, "killed", ignore=SCRATCH)))
    assert (main([*command, "output=out"]), main([*command, "output=killed"])) == (0, 0)
    assert json.loads(Path("killed/metrics.json").read_text())["requests"] == 1


def test_a_refitted_file_of_a_part_drops_the_takes_of_an_output_file(capsys):
    kept = []
    for token_id in 5, 5, 6:
        Path("token.txt").write_text(str(token_id))
        assert main([*SPEECH, FAVOUR % "token.txt", BOOK, "output_file=a.wav"]) == 0
        kept.append("kept 2 of 2" in capsys.readouterr().err)
    assert kept == [False, True, False]


def test_a_large_checkpoint_file_counts_by_its_content_and_not_by_its_time(monkeypatch, capsys):
    large = with_large_file(Path("model"))
    command = [*SPEECH, *LINES, "model.path=model"]
    assert main(command) == 0
    os.utime(large, (1, 1))
    assert (main(command), "Nothing to do" in capsys.readouterr().err) == (0, True)
    with monkeypatch.context() as patch:
        digest, read = hashlib.file_digest, []
        patch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or digest(file, kind))
        assert (main(command), str(large) in read, len(read) > 1) == (0, False, True)
    with large.open("r+b") as file:
        file.write(b"other")
    os.utime(large, (1, 1))
    assert (main(command), "another job" in capsys.readouterr().err) == (2, True)


def test_an_edit_of_a_class_that_is_registered_with_transformers_makes_another_job(tiny_llama, monkeypatch, capsys):
    shutil.copytree(tiny_llama, "model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"model_type": "noted", "architectures": ["Noted"]}))
    Path("noted_model.py").write_text(REGISTERS)
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("noted_model")
    prompt = "request.token_ids=[3,4]", "request.max_tokens=1"
    command = ["+runner=ar", *arguments("ar", Path("model"), *prompt, mode="pytorch"), "output=out"]
    assert (main(command), main(command)) == (0, 0)
    Path("noted_model.py").write_text(f"{REGISTERS}\nSCALE = 2")
    assert main(command) == 2
    assert "from before noted_model changed" in capsys.readouterr().err


def test_a_sweep_gets_another_folder_once_a_parts_weights_are_refitted(monkeypatch):
    replace_processes(monkeypatch)
    command = ["-m", *SPEECH, FAVOUR % "token.txt", "text=Hi."]
    for token_id in 5, 6, 5:
        Path("token.txt").write_text(str(token_id))
        assert main(command) == 0
    assert [omnirun.read_results(x / "0")[0].token_ids[0] for x in sorted(Path("multirun").iterdir())] == [5, 6]


def test_other_settings_of_ones_own_audio_streamer_make_another_job(capsys):
    assert main([*SPEECH, *LINES, STREAMER]) == 0
    assert main([*SPEECH, *LINES, STREAMER, "runner.audio_streamer.max_batch=1"]) == 0
    assert main([*SPEECH, *LINES, STREAMER, "+runner.audio_streamer.gain=2"]) == 2
    assert "from before runner.audio_streamer changed" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["output=out", "output_file=a.wav"])
def test_a_job_goes_on_in_the_dtype_that_it_began_with(monkeypatch, where):
    command, dtypes, facts = (
        [*SPEECH, "model.dtype=auto", "request.temperature=0", BOOK, where],
        [],
        engines.engine_facts,
    )
    monkeypatch.setattr(engines, "engine_facts", lambda x: dtypes.append(facts(x)["dtype"]) or facts(x))
    monkeypatch.setattr(machine, "has_bfloat16", lambda _: False)
    assert main(command) == 0
    monkeypatch.setattr(machine, "has_bfloat16", lambda _: True)
    Path("book.txt").write_text("One.\n\nThree.\n")
    assert (main(command), set(dtypes)) == (0, {"float32"})
    assert (main([*command, "overwrite=true"]), dtypes[-1]) == (0, "bfloat16")


def test_both_stages_go_on_in_the_dtypes_that_they_began_with(monkeypatch, tiny_omni):
    limits = "request.max_tokens=2", "request.talker.max_tokens=2"
    command = [
        "+runner=omni",
        *arguments("omni", tiny_omni.folder, "model.dtype=auto", mode="pytorch"),
        *limits,
        *LINES,
    ]
    for has_bfloat16, text in (False, "One.\n"), (True, "One.\nTwo.\n"):
        monkeypatch.setattr(machine, "has_bfloat16", lambda _, answer=has_bfloat16: answer)
        Path("in.txt").write_text(text)
        assert main(command) == 0
        assert [metrics()[key] for key in ("requests", "dtype", "talker_dtype")] == [1, "float32", "float32"]


def test_the_last_line_counts_the_results_that_reached_max_tokens(capsys):
    rows = [{"text": "Hi.", "ignore_eos": True}, {"text": "Hi.", "max_tokens": 0}, {"text": "Ho.", "ignore_eos": True}]
    for count, words in (2, "1 result reached"), (3, "2 results reached"), (3, "2 results reached"):
        write_rows(Path("in.jsonl"), *rows[:count])
        assert main([*SPEECH, "input=in.jsonl", "output=out"]) == 0
        assert f"{words} max_tokens" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("where", ["text=Hi. output=out", f"{BOOK} output=out", f"{BOOK} output_file=a.wav"])
def test_speech_that_never_ends_fails_and_each_rerun_tries_other_seeds(monkeypatch, capsys, where):
    build, seeds = InputProcessor.build, []

    def with_low_cap(processor, request, prompt, key, request_id):
        if request_id:  # The check at the engine's start has none.
            seeds[-1].add(request.seed)
        return build(processor, request, attrs.evolve(prompt, max_tokens=2), key, request_id)

    monkeypatch.setattr(InputProcessor, "build", with_low_cap)
    command = [*SPEECH, "request.max_tokens=null", "request.ignore_eos=true", *where.split()]
    for _ in range(3):
        seeds.append(set())
        assert main(command) == 1
        assert "did not end within its length limit" in capsys.readouterr().err
        assert "output_file" in where or metrics()["errors"] == 1
    assert all(seeds)
    assert len(set.union(*seeds)) == sum(map(len, seeds))


@pytest.mark.parametrize("where", ["output=out", "output_file=a.wav"])
def test_a_rerun_keeps_the_takes_before_a_segment_that_never_ends_and_not_their_seed(monkeypatch, where):
    build, seeds = InputProcessor.build, []

    def with_endless_second_segment(processor, request, prompt, *rest):
        if request.text == "Two.":
            seeds[-1].add(request.seed)
            request, prompt = attrs.evolve(request, max_tokens=None), attrs.evolve(prompt, max_tokens=2)
        return build(processor, request, prompt, *rest)

    monkeypatch.setattr(InputProcessor, "build", with_endless_second_segment)
    takes = set()
    for _ in range(3):
        seeds.append(set())
        assert main([*SPEECH, "request.ignore_eos=true", BOOK, where]) == 1
        takes |= {(path, path.stat().st_mtime_ns) for path in Path().rglob("*.safetensors")}
    assert (len(takes), len(set.union(*seeds))) == (1, 3)


def test_a_job_says_that_an_export_has_the_chat_templates_positions(tiny_omni, capsys):
    fields = "request.export=[hidden]", "request.export_positions=last", "request.max_tokens=0"
    write_rows(Path("in.jsonl"), {"text": "Hi"}, {"text": "Hi", "raw": True}, {"text": "Hi", "raw": False})
    assert (
        main(
            ["+runner=ar", *arguments("ar", tiny_omni.folder, *fields, mode="pytorch"), "input=in.jsonl", "output=out"]
        )
        == 0
    )
    assert capsys.readouterr().err.count("the chat template was applied") == 1
    assert [len(result.warnings) for result in omnirun.read_results(OUT)] == [1, 0, 0]
