"""Every field of Request is obeyed or refused on every path. One that changes nothing fails, whatever it warns of."""

import base64
import contextlib
import json
from typing import Any, NamedTuple

import attrs
import pytest
import soundfile
from starlette.testclient import TestClient

import omnirun
from omnirun import Request
from omnirun.audio import filters as audio_filters
from omnirun.cli.main import main
from omnirun.config.schema import ServerConfig
from omnirun.engine.step.speech_output import DROPPED_TEXT
from omnirun.request.request import PROMPT_FIELDS, TALKER_FIELDS
from omnirun.request.result import join
from omnirun.serve.app import make_app
from omnirun.serve.service import Service
from tests.helpers.omni_requests import sound
from tests.helpers.support import DATA, TINY_BASE, arguments, build
from tests.helpers.tiny_chat import CLOCK, TinyChat

A, B, C = LETTERS = [64, 65, 66]  # ids that every model here has
EOS = "EOS"  # in a logit_bias, it stands for the model's own
FEW = {"allowed_token_ids": [A, B, C, *range(70, 79)], "max_tokens": 10}
GREEDY = {"temperature": 0}
ECHO = {"export": ["token_ids"]}  # a text model then shows its prompt, as a talker does in its segments
HOT = {"temperature": 100}
SURE = {"logit_bias": {A: 100}}
SAYS = {"regex": r"a\. B\.\n\n\*C\*\.", "max_tokens": 20}  # a thinker's answer, which is the talkers' text too
TEXT = "a. B.\n\n*C*."
RECORDING = {"ref_audio": "voice.wav"}
TWO_CALLS = {"tools": [CLOCK], "tool_choice": "required", "max_tokens": 120, "additional_information": {"calls": 2}}
BASE = {"text": TEXT, "seed": 1, "temperature": 1, "max_tokens": 3}
TALKER = {"max_tokens": 2, "temperature": 1}


class Row(NamedTuple):
    value: Any
    obeyed_on: str  # the paths that must not refuse it; any other must do one or the other
    beside: dict[str, Any] = {}  # noqa: RUF012  # the fields without which it would have nothing to change
    moot_on: str = ""  # the paths that give it nothing to change


PYTHON = "speech.python speech.file text.python text.file omni.python"
SAMPLED = f"{PYTHON} speech.open text.open text.http omni.http"
EVERY = f"{SAMPLED} speech.http speech.websocket"
WRITTEN = "text.python text.file text.open text.http omni.python omni.http"
CHAT = "text.python text.file text.open text.http"
SPEECH = "speech.python speech.file speech.open speech.http speech.websocket"
SPOKEN = f"{SPEECH} omni.python omni.http"
TINY_OMNI = "omni.python omni.http linked.python"  # its template has no variables, and no place for a second call
NO_FILE = "speech.python speech.open omni.python linked.python"  # a Result holds samples
ROWS = {
    "id": Row("mine", PYTHON),
    "priority": Row(1, SAMPLED),
    "text": Row("Other words", EVERY, GREEDY),
    "text_file": Row("text.txt", PYTHON, ECHO),
    "text_file_encoding": Row("windows-1252", PYTHON, ECHO | {"text": None, "text_file": "text.txt"}),
    "messages": Row([{"role": "system", "content": "Hush."}, {"role": "user", "content": "Why?"}], WRITTEN),
    "token_ids": Row([5, 6, 7], PYTHON),
    "prompt_embeds": Row([[0.5, -1.0] * 24] * 2, "text.python text.file"),
    "audio": Row("voice.wav", "omni.python"),
    "raw": Row(True, "text.python text.file text.open omni.python"),
    "chat_template_kwargs": Row({"enable_thinking": False}, CHAT, moot_on=TINY_OMNI),
    "continue_final_message": Row(True, "text.python text.file text.http"),
    "tools": Row([CLOCK], CHAT),
    "tool_choice": Row("required", WRITTEN, {"tools": [CLOCK], "tool_choice": "none"}),
    "parallel_tool_calls": Row(False, "text.python text.file", TWO_CALLS, moot_on=TINY_OMNI),
    "max_tokens": Row(2, EVERY),
    "min_tokens": Row(3, SAMPLED, SURE | {"stop_token_ids": [A]}),
    "stop": Row(". B", WRITTEN, SAYS),
    "stop_token_ids": Row([A], SAMPLED, SURE),
    "ignore_eos": Row(True, SAMPLED, {"logit_bias": {EOS: 100}}),
    "temperature": Row(0, EVERY),
    "top_k": Row(1, EVERY, HOT),
    "top_p": Row(0.001, EVERY, HOT),
    "min_p": Row(1, SAMPLED, HOT),
    "seed": Row(2, EVERY),
    "repetition_penalty": Row(1e-6, EVERY, {"max_tokens": 6}),
    "frequency_penalty": Row(-2, SAMPLED, FEW),
    "presence_penalty": Row(-2, SAMPLED, FEW),
    "logit_bias": Row({A: 100}, SAMPLED),
    "allowed_token_ids": Row(LETTERS, SAMPLED),
    "bad_words": Row([[A]], SAMPLED, SURE),
    "logprobs": Row(1, SAMPLED),
    "logprobs_mode": Row("processed", SAMPLED, {"logprobs": 3, "top_k": 1}),
    "prompt_logprobs": Row(1, "text.python text.file text.http omni.python omni.http"),
    "json_schema": Row({"const": 1}, WRITTEN),
    "regex": Row("abc", WRITTEN),
    "mtp": Row({"temperature": 0}, "speech.python speech.file speech.open omni.python", SAYS),
    "talker": Row(TALKER | {"max_tokens": 1}, "omni.python", SAYS),
    "voice": Row("saved", SPEECH, SAYS),
    "language": Row("english", SPOKEN, SAYS),
    "instructions": Row("Shout.", "omni.python omni.http", SAYS),
    "text_layout": Row("whole", "speech.python speech.file speech.http", SAYS),
    "split": Row("sentence", "speech.python speech.file speech.open omni.python", SAYS),
    "markup": Row("tags", "speech.python speech.file speech.http", {"text": "a [pause:1s] b"}),
    "lexicon": Row({"a": "Other"}, SPOKEN, SAYS),
    "paragraph_pause_s": Row(1, SPOKEN, SAYS),
    "speed": Row(0.5, SPOKEN, SAYS),
    "sample_rate": Row(8000, SPOKEN, SAYS),
    "trim_silence": Row(True, SPOKEN, SAYS),
    "audio_format": Row("flac", "speech.file speech.http speech.websocket omni.http", SAYS, moot_on=NO_FILE),
    "subtitles": Row(
        "srt", "speech.python speech.file speech.open speech.http omni.python", SAYS, moot_on="linked.python"
    ),
    "ref_audio": Row("voice.wav", SPEECH, SAYS),
    "ref_text": Row("What it says.", SPEECH, RECORDING),
    "clone": Row("embedding", SPEECH, RECORDING | {"ref_text": "What it says."}),
    "speaker_embedding": Row([0.5, -1.0] * 32, SPEECH, SAYS),
    "steer": Row([{"layer": 1, "vector": [9.0, -9.0] * 24}], "text.python text.file text.open text.http"),
    "export": Row(["token_ids"], SAMPLED),
    "export_positions": Row("last", SAMPLED, {"export": ["token_ids"]}),
    "additional_information": Row({"shift": 1}, f"{PYTHON} speech.open text.open"),
}
API_NAMES = {
    "max_tokens": "max_new_tokens",
    "audio_format": "response_format",
    "text_layout": "non_streaming_mode",
    "clone": "x_vector_only_mode",
}


class Witness:
    """A logits processor that shows in the output the fields that only the scheduler or a user's part reads."""

    def __call__(self, logits, token_ids, request):
        if request.priority or "shift" in request.additional_information:
            logits[C] += 1e3
        if "calls" in request.additional_information:  # after a call, it begins another
            logits[259] += 1e3
        return logits


class Refused(NamedTuple):
    message: str


def outcome(result):
    if result.error:
        return Refused(result.error)
    audio = None if result.audio is None else result.audio.round(3).tobytes()
    shapes = {name: list(tensor.shape) for name, tensor in result.tensors.items()}
    scores = [len(entry) for entry in result.logprobs or ()], bool(result.prompt_logprobs)
    return result.id == "mine", result.token_ids, result.text, audio, result.segments, shapes, scores


def speech_body(fields):
    body = {API_NAMES.get(name, name): value for name, value in fields.items()}
    body |= {name: True for name in ("non_streaming_mode", "x_vector_only_mode") if name in body}
    if "ref_audio" in body:
        with open(body["ref_audio"], "rb") as file:
            body["ref_audio"] = base64.b64encode(file.read()).decode()
    return {"response_format": "pcm", **body}


class Paths:
    """One model behind each of its interfaces. Each method takes a request's fields, and gives what came of them."""

    def __init__(self, kind, runner, folder, extra, stack):
        self.kind = kind
        self.has_stages = runner == "omni"
        witness = f"runner.logits_processors.own._target_={__name__}.Witness"
        extra = *extra, f"+stages.thinker.{witness}" if runner == "omni" else f"+{witness}", "voices_dir=voices"
        assembly = build(runner, folder, *extra, mode="kernels")
        self.engine = stack.enter_context(assembly.engine)
        self.command = [f"+runner={runner}", *arguments(runner, folder, *extra, mode="kernels")]
        self.eos = min(assembly.root.input_processor.model.eos_token_ids)
        app = make_app(Service(assembly, ServerConfig(), kind), None)
        self.client = stack.enter_context(TestClient(app, base_url="http://127.0.0.1"))
        self.job_outcomes = {}

    def requests(self, name):
        """The fields of a request without the field and of one with it."""
        row = ROWS[name]
        beside = {} if self.kind == "speech" and row.beside is SAYS else row.beside
        without = BASE | ({"talker": TALKER} if self.has_stages else {}) | beside
        if EOS in without.get("logit_bias", ()):
            without["logit_bias"] = {self.eos: 100}
        prompt = {"text": None} if name in PROMPT_FIELDS else {}
        changed = without | prompt | {name: row.value}
        return [{name: value for name, value in fields.items() if value is not None} for fields in (without, changed)]

    def python(self, fields):
        return outcome(self.engine.generate([Request(**fields)])[0])

    def open(self, fields):
        with self.engine.open(Request(**fields)) as live:
            live.end()
            return outcome(join(list(live)))

    def file(self, fields):
        if not self.job_outcomes:
            self.run_job()
        return self.job_outcomes[json.dumps(fields)]

    def run_job(self):
        lines = list(dict.fromkeys(json.dumps(fields) for name in ROWS for fields in self.requests(name)))
        with open(f"{self.kind}.jsonl", "w") as file:
            file.write("\n".join(lines))
        job = f"input={self.kind}.jsonl", "input_columns.temperature=temperature", f"output={self.kind}"
        assert main([*self.command, *job]) == 1
        with open(f"{self.kind}/results.jsonl") as file:
            suffixes = {row["index"]: row.get("audio", "")[-4:] for row in map(json.loads, file)}
        for line, result in zip(lines, omnirun.read_results(self.kind), strict=True):
            self.job_outcomes[line] = outcome(result) if result.error else (outcome(result), suffixes[result.index])

    def http(self, fields):
        fields = dict(fields)
        text = fields.pop("text", "")
        if self.kind == "speech":
            reply = self.client.post("/v1/audio/speech", json={"input": text, **speech_body(fields)})
            return reply.content if reply.is_success else Refused(reply.text)
        body = {"messages": [{"role": "user", "content": text}], **fields}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if self.has_stages and body["talker"] == TALKER:  # a chat has the talker's fields under `audio`
            spoken = {name: body.pop(name) for name in TALKER_FIELDS if name in body}
            body.setdefault("audio", speech_body(body.pop("talker") | spoken))
        reply = self.client.post("/v1/chat/completions", json=body)
        if not reply.is_success:
            return Refused(reply.text)
        [choice] = reply.json()["choices"]
        message = choice["message"]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        exports = [choice.get(name) for name in ("logprobs", "prompt_logprobs", "tensors")]
        audio = message.get("audio") or {}
        num_best = [len(entry["top_logprobs"]) for entry in (exports[0] or {}).get("content", ())]
        return (
            message["content"],
            calls,
            audio.get("data"),
            [*map(bool, exports), num_best],
            exports[2],
            reply.json()["usage"],
        )

    def websocket(self, fields):
        fields = dict(fields)
        text = fields.pop("text", "")
        with self.client.websocket_connect("ws://127.0.0.1/v1/audio/speech/stream") as socket:
            socket.send_json({"type": "session.config", **speech_body(fields)})
            socket.send_json({"type": "ping"})
            if (answer := socket.receive_json())["type"] == "error":
                return Refused(answer["message"])
            socket.send_json({"type": "input.text", "text": text})
            socket.send_json({"type": "input.done"})
            audio = b""
            while "session.done" not in ((message := socket.receive()).get("text") or ""):
                audio += message.get("bytes") or b""
            return audio


@pytest.fixture(scope="module")
def paths(tmp_path_factory, make_text_model, tiny_omni):
    chat = TinyChat(make_text_model, "qwen")
    designer = f"stages.talker.model.path={DATA / 'qwen3_tts/voice_design/checkpoint'}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(tmp_path_factory.mktemp("fields")))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(audio_filters, "QUIET", 2)  # a random codec is never silent
        soundfile.write("voice.wav", sound(0.3), 16_000)
        with open("text.txt", "w", encoding="utf-8") as file:
            file.write("Un café, ou un thé très léger")
        speech = Paths("speech", "ar_mtp", TINY_BASE, (), stack)
        text = Paths("text", "ar", chat.folder, ["runner.steering.layers=[1]"], stack)
        omni = Paths("omni", "omni", tiny_omni.folder, [designer], stack)
        linked = Paths("linked", "omni", tiny_omni.folder, (), stack)  # with the talker that reads its tokens
        speech.engine.save_voice("saved", "voice.wav")
        ways = {
            speech: "python open file http websocket",
            text: "python open file http",
            omni: "python http",
            linked: "python",
        }
        yield {f"{model.kind}.{way}": (model, getattr(model, way)) for model in ways for way in ways[model].split()}


def test_narrowing_the_draw_makes_a_greedy_checkpoint_sample(text_engine):
    asked = ({}, {"top_p": 1.0}, {"top_p": 0.9}, {"top_p": 0.9, "temperature": 1})
    results = text_engine.generate(Request(token_ids=[5], max_tokens=8, seed=1, **fields) for fields in asked)
    greedy, neutral, narrowed, sampled = (result.token_ids for result in results)
    assert greedy == neutral != narrowed == sampled


@pytest.mark.parametrize("name", attrs.fields_dict(Request))
def test_a_field_is_obeyed_or_refused_on_every_path(paths, name):
    obeyed_on = ROWS[name].obeyed_on.split()
    assert set(obeyed_on) <= paths.keys()
    faults = {}
    for path, (model, run) in paths.items():
        without, given = model.requests(name)
        result = run(given)
        if not isinstance(result, Refused):
            baseline = run(without)
            if name == "ignore_eos" and isinstance(baseline, Refused) and DROPPED_TEXT.message in baseline.message:
                continue  # without it, the forced EOS cuts the text short
            if isinstance(baseline, Refused):
                faults[path] = f"there is nothing to compare with: {baseline.message}"
            elif result == baseline and path not in ROWS[name].moot_on.split():
                faults[path] = "ignored"
        elif path in obeyed_on:
            faults[path] = result.message
    assert faults == {}
