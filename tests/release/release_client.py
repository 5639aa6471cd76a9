"""A client of the routes, fields and socket messages in the manual. `pin.py` stores what a release answers to it."""

import base64
import contextlib
import json

import httpx2
import numpy as np
from pinned import SPEECH_MODEL, TWO_MODELS, read_rows, server
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

SPEECH, SOCKET, VOICES = "/v1/audio/speech", "/v1/audio/speech/stream", "/v1/audio/voices"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Of other keys only the value's type is kept, since it may be a time, a random id or a message's wording.
_EXACT_KEYS = {
    *("type", "object", "status", "param", "role", "finish_reason", "content", "text", "transcript"),
    *("format", "sample_rate", "dtype", "name", "token"),
    *("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens", "total_tokens"),
}


class Client:
    """Notes an outline of each answer under a label."""

    def __init__(self):
        self.answers = {}

    def call(self, label, http, method, route, **options):
        response = http.request(method, route, **options)
        media_type = response.headers["content-type"].partition(";")[0]
        answer = {"status": response.status_code, "media_type": media_type}
        if media_type == "application/json" and response.content:
            answer["body"] = outline(response.json())
        elif media_type == "text/event-stream":
            lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
            answer["events"] = _first_of_each_kind([line if line == "[DONE]" else json.loads(line) for line in lines])
        elif route == SPEECH:
            answer["sample_rate"] = response.headers["x-sample-rate"]
            if options["json"].get("response_format") == "pcm":
                answer["audio"] = _excerpt(response.content)
        self.answers[label] = answer

    def exchange(self, label, socket, messages, *, until):
        for message in messages:
            socket.send(json.dumps(message))
        events, audio = [], b""
        while not events or events[-1]["type"] != until:
            received = socket.recv(120)
            if isinstance(received, bytes):
                audio += received
            else:
                events.append(json.loads(received))
        self.answers[label] = {"events": _first_of_each_kind(events), "audio": _excerpt(audio)}


def outline(value, key=None):
    if isinstance(value, dict):
        return {name: outline(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [outline(item) for item in value]
    return value if key in _EXACT_KEYS or value is None else type(value).__name__


def _excerpt(pcm):
    """Its length and a few of its samples, which are enough to tell one voice or seed from another."""
    samples = np.frombuffer(pcm, "<i2") / 2**15
    return {"length": len(samples), "samples": samples[500::1000].tolist()}


def _first_of_each_kind(events):
    """How a stream is cut into events depends on timing, so only their kinds, order and keys are kept."""
    kinds = {}
    for event in events:
        if event == "[DONE]":
            kinds[event] = event
        elif "type" in event:
            kinds.setdefault(event["type"], outline(event))
        elif not event["choices"]:
            kinds["usage"] = outline(event)
        else:
            [choice] = event["choices"]
            keys = dict.fromkeys([*choice, *(f"delta.{key}" for key in choice.get("delta", ()))])
            if kind := choice["finish_reason"] or choice.get("delta", {}).get("role"):
                kinds.setdefault(kind, {"object": event["object"], "keys": keys})
    return [{kind: event} for kind, event in kinds.items()]


def converse(folder):
    """Returns the outlined answers of a speech server and an omni server that are started in this folder."""
    client = Client()
    with (
        server("+runner=ar_mtp", *SPEECH_MODEL, folder=folder) as speech_address,
        server("+runner=omni", *TWO_MODELS, folder=folder) as omni_address,
        http_client(speech_address()) as speech,
        http_client(omni_address()) as omni,
    ):
        _use_speech(client, speech, folder)
        _use_socket(client, speech_address(), folder)
        _use_text(client, omni)
        for runner, http in ("ar_mtp", speech), ("omni", omni):
            for route in "/", "/health", "/metrics", "/v1/models", VOICES:
                client.call(f"{runner}: GET {route}", http, "GET", route)
            client.call(f"{runner}: HEAD /health", http, "HEAD", "/health")
            client.call(f"{runner}: one model", http, "GET", "/v1/models/any/name")
    return client.answers


def http_client(address):
    return httpx2.Client(base_url=f"http://{address}", timeout=120, trust_env=False)


def _speech_settings(folder):
    """The fields that the route and the socket share, in sets that can be given together."""
    recording = base64.b64encode((folder / "recording.wav").read_bytes()).decode()
    [embedding] = [row["speaker_embedding"] for row in read_rows(folder / "speech.jsonl") if "speaker_embedding" in row]
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    settings = {
        "a saved voice": {"model": "tts-1", "voice": "recorded", "language": "English", "task_type": "Base"},
        "a voice by id": {"voice": {"id": "embedded"}, "instructions": "", **sampling},
        "an OpenAI voice": {"voice": "alloy", "extra_params": sampling, "sample_rate": 24_000, "speed": 1.0},
        "a speaker": {"speaker": "embedded", "non_streaming_mode": False, "word_timestamps": False},
        "a recording": {"ref_audio": f"data:audio/wav;base64,{recording}", "ref_text": "This is my voice."},
        "references": {"references": [{"audio_path": recording, "text": "Hi."}], "x_vector_only_mode": True},
        "an embedding": {"speaker_embedding": embedding, "initial_codec_chunk_frames": 1, "split_granularity": "none"},
    }
    return {label: {"seed": 1, "max_new_tokens": 2, "response_format": "pcm"} | own for label, own in settings.items()}


def _use_speech(client, http, folder):
    settings = _speech_settings(folder)
    for label, fields in settings.items():
        client.call(f"speech: {label}", http, "POST", SPEECH, json={"input": "Good day."} | fields)
    plain = {"input": "Good day.", "voice": "embedded", "seed": 1, "max_new_tokens": 2}
    for label, fields in {
        "the default format": {},
        **{name: {"response_format": name} for name in ("mp3", "wav", "opus", "flac", "aac")},
        "a whole file": {"response_format": "wav", "stream": False, "speed": 2.0, "sample_rate": 16_000},
        "a stream of bytes": {"response_format": "pcm", "stream_format": "audio"},
        "events": {"response_format": "pcm", "stream_format": "sse"},
        "events by stream": {"response_format": "pcm", "stream": True},
        "an unknown field": {"no_such_field": 1},
    }.items():
        client.call(f"speech: {label}", http, "POST", SPEECH, json=plain | fields)

    form = {"name": "new", "ref_text": "This is my voice.", "consent": "given", "speaker_description": "Noise."}
    upload = {"audio_sample": (folder / "recording.wav").read_bytes()}
    client.call("voices: save a recording", http, "POST", VOICES, data=form, files=upload)
    form = {"name": "new", "speaker_embedding": json.dumps(settings["an embedding"]["speaker_embedding"])}
    client.call("voices: replace it with an embedding", http, "POST", VOICES, data=form)
    client.call("voices: delete it", http, "DELETE", f"{VOICES}/new")
    client.call("voices: delete it again", http, "DELETE", f"{VOICES}/new")


def _use_socket(client, address, folder):
    text = [{"type": "input.text", "text": "Good "}, {"type": "input.text", "text": "day."}, {"type": "input.done"}]
    with connect(f"ws://{address}{SOCKET}", proxy=None) as socket:
        for number, (label, fields) in enumerate(_speech_settings(folder).items()):
            config = {"type": "session.config", "stream_audio": number % 2 == 0} | fields
            client.exchange(f"socket: {label}", socket, [config, *text], until="session.done")
        client.exchange("socket: ping", socket, [{"type": "ping"}], until="pong")
        client.exchange("socket: cancel", socket, [{"type": "input.cancel"}], until="audio.done")
        client.exchange("socket: a bad message", socket, [{"type": "no.such.type"}], until="error")
        with contextlib.suppress(ConnectionClosedOK):
            client.exchange("socket: close", socket, [{"type": "session.close"}], until=None)
        client.answers["socket: close"] = {"code": socket.close_code}


def _use_text(client, http):
    sampling = {
        **{"model": "any", "user": "someone", "n": 2, "seed": 1, "max_tokens": 4, "min_tokens": 1, "ignore_eos": True},
        **{"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "logit_bias": {"5": 1.0}},
        **{"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.1},
        **{"stop": ["never"], "stop_token_ids": [9], "export": ["hidden"], "export_positions": "last"},
    }
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    cases = {
        "sampling": sampling,
        "regex": {"regex": "Yes|No"},
        "a schema": {"response_format": schema},
        "any object": {"response_format": {"type": "json_object"}, "max_tokens": 1},
        "a stream": {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 1},
    }
    messages = [{"role": "developer", "content": "Hush."}, {"role": "user", "content": [{"type": "text", "text": "?"}]}]
    chat = {"messages": messages, "modalities": ["text"]}
    for label, fields in cases.items():
        client.call(f"chat: {label}", http, "POST", CHAT, json=chat | fields)
        client.call(f"completion: {label}", http, "POST", COMPLETIONS, json={"prompt": "Why"} | fields)

    fields = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2, "tools": [], "store": False}
    client.call("chat: logprobs", http, "POST", CHAT, json=chat | fields)
    audio = {"format": "pcm16", "instructions": "Calm.", "max_new_tokens": 2}
    fields = {"modalities": ["text", "audio"], "audio": audio, "regex": "Yes|No", "seed": 1}
    client.call("chat: a spoken answer", http, "POST", CHAT, json=chat | fields)
    fields = {"prompt": [[5, 6], "Why"], "logprobs": 1, "max_tokens": 2, "echo": False, "best_of": 1}
    client.call("completion: logprobs", http, "POST", COMPLETIONS, json=fields)
