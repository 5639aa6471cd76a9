"""The speech routes of a real server process, through OpenAI's client where it can go."""

import base64
import contextlib
import functools
import http.client
import io
import json
import time
import wave

import httpx2
import numpy as np
import openai
import pytest
import soundfile

from omnirun import Request
from omnirun.serve.speech.encoding import MEDIA_TYPES
from tests.helpers.reference_audio import GOLDENS, recording, wav_bytes
from tests.helpers.serving import decode, read_until, samples, send, serve, sse_events, until
from tests.helpers.support import TINY_BASE, load

TEXT = "The quick brown fox jumps over the lazy dog."
LONG = " ".join([TEXT] * 13)
RUNAWAY = {"input": "Hi.", "temperature": 50, "top_k": 250, "seed": 4}  # it never samples the end of speech
STEP = 1.1 / 32767


@pytest.fixture(scope="module")
def demo():
    with serve(
        "ar_mtp", "bundled:demo_voice", "request.seed=1", "server.allowed_origins=[http://app.example]"
    ) as served:
        yield served
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def spoken():
    return load("ar_mtp", "bundled:demo_voice", mode="kernels").generate([Request(text=TEXT, seed=1)])[0].audio


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    voices_dir = tmp_path_factory.mktemp("served") / "voices"
    with serve("ar_mtp", TINY_BASE, "request.max_tokens=4", f"voices_dir={voices_dir}", key="s3cret") as served:
        served.voices_dir = voices_dir
        yield served
        assert "Traceback" not in served.log()
        assert "s3cret" not in served.log()


@pytest.mark.parametrize(
    ("name", "magic", "media_type"),
    [
        (openai.omit, b"\xff\xf3", "audio/mpeg"),
        ("wav", b"RIFF", "audio/wav"),
        ("opus", b"OggS", "audio/ogg"),
        ("flac", b"fLaC", "audio/flac"),
        ("aac", b"\xff\xf1", "audio/aac"),
    ],
)
@pytest.mark.parametrize("stream", [None, False, True])
def test_each_format_holds_the_engines_audio(demo, spoken, name, magic, media_type, stream):
    how = {None: {}, False: {"extra_body": {"stream": False}}, True: {"stream_format": "audio"}}[stream]
    reply = demo.openai.audio.speech.create(model="tts-1", voice="alloy", input=TEXT, response_format=name, **how)
    assert (reply.content[: len(magic)], reply.response.headers["content-type"]) == (magic, media_type)
    audio, _ = decode(reply.content)
    if name in ("wav", "flac"):
        assert reply.content.count(magic) == 1
        np.testing.assert_allclose(audio, spoken, atol=2 * STEP)
    else:  # an encoder adds a delay, which a streamed file cannot declare
        assert 0 <= len(audio) - len(spoken) < 2400
        delay = np.correlate(audio[24_000:50_400], spoken[24_000:48_000]).argmax()
        assert np.corrcoef(audio[delay : delay + len(spoken)], spoken)[0, 1] > 0.95
    if name == "flac" and not stream:
        assert soundfile.info(io.BytesIO(reply.content)).frames == len(spoken)
    if name == "wav" and stream is False:
        with wave.open(io.BytesIO(reply.content)) as file:
            assert file.getnframes() == len(spoken)


@pytest.mark.parametrize("name", ["wav", "pcm", "mp3", "opus", "flac", "aac"])
def test_audio_arrives_while_the_request_still_runs(demo, name):
    finished = demo.metric("requests_total")
    speech = demo.openai.audio.speech.with_streaming_response
    fields = {"model": "gpt-4o-mini-tts", "voice": "nova", "input": LONG, "response_format": name}
    with speech.create(**fields, **({"stream_format": "audio"} if name == "flac" else {})) as reply:
        assert len(next(reply.iter_bytes(1000))) == 1000
    demo.wait_until_idle()
    assert demo.metric("requests_total") == finished


@pytest.mark.parametrize("how", [{"stream_format": "sse"}, {"stream": True}])
def test_events_carry_the_same_audio(demo, spoken, how):
    reply = demo.speak(input=TEXT, **how)
    *deltas, done = sse_events(reply)
    assert {(delta["type"], delta["response_format"]) for delta in deltas} == {("speech.audio.delta", "pcm")}
    np.testing.assert_allclose(samples(b"".join(base64.b64decode(x["audio"]) for x in deltas)), spoken, atol=STEP)
    usage = {"input_tokens": len(TEXT), "output_tokens": len(TEXT) + 9, "total_tokens": 2 * len(TEXT) + 9}
    assert [segment["text"] for segment in done.pop("segments")] == [TEXT]
    assert done == {"type": "speech.audio.done", "usage": usage, "finish_reason": "stop", "warnings": []}


@pytest.mark.parametrize(("speed", "rate"), [(0.25, 24_000), (1.5, 16_000), (4, 24_000), (1, 44_100)])
def test_speed_changes_the_length_and_keeps_the_pitch(demo, spoken, speed, rate):
    audio = samples(demo.speak(input=TEXT, speed=speed, sample_rate=rate).content)
    assert len(audio) / rate == pytest.approx(len(spoken) / 24_000 / speed, rel=0.05)
    lags = np.arange(rate // 300, rate // 120)
    assert rate / lags[np.argmax([audio[lag:] @ audio[:-lag] for lag in lags])] == pytest.approx(200, rel=0.03)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": None}, "input", "missing required field"),
        ({"input": " \n"}, None, "empty"),
        ({"input": "x" * 4097}, "input", "limit is 4,096"),
        ({"voice": "<b>nobody</b>"}, None, "unknown voice '<b>nobody</b>'"),
        ({"speed": 5}, "speed", "<= 4"),
        ({"response_format": "wma"}, "response_format", "'wma'. Choose from: aac, alaw, flac, mp3,"),
        ({"response_format": "ulaw", "sample_rate": 16_000}, "sample_rate", "always at 8000 Hz"),
        ({"subtitles": "srt", "stream_format": "audio"}, "subtitles", "use sse"),
        ({"input": "a " * 100, "lexicon": {"a": "b" * 200}}, "lexicon", "longer than 8,192"),
        ({"response_format": "opus", "sample_rate": 44_100}, "sample_rate", "48000"),
        ({"text_file": "notes.txt"}, "text_file", "unknown or unsupported field"),
        ({"extra_params": {"cfg_scale": 2}}, "extra_params", "cfg_scale"),
        ({"temperature": -1}, None, "temperature"),
        ({"ref_audio": "AAAA"}, "ref_audio", "cannot clone a voice. Remove ref_audio"),
        ({"x_vector_only_mode": True}, "x_vector_only_mode", "Remove x_vector_only_mode"),
        ({"word_timestamps": True}, "word_timestamps", "not supported"),
        ({"task_type": "Base"}, "task_type", "is CustomVoice"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(demo, fields, param, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        demo.openai.post("/audio/speech", cast_to=object, body={"input": "Hi.", **fields})
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert cause in caught.value.body["message"]


def g711(codes, law):
    """The 16-bit value and the step's size for each code, from the segment tables of ITU-T G.711."""
    bits = np.frombuffer(codes, np.uint8).astype(int) ^ (0x7F if law == "ulaw" else 0x55)
    sign, segment, level = np.where(bits & 0x80, 1, -1), bits >> 4 & 7, bits & 15
    if law == "ulaw":
        return sign * 4 * (((2 * level + 33) << segment) - 33), 8 << segment
    shift = np.maximum(segment - 1, 0)
    return sign * 8 * ((2 * level + np.where(segment, 33, 1)) << shift), 16 << shift


@pytest.mark.parametrize(("law", "stream"), [("ulaw", None), ("alaw", False)])
def test_telephone_audio_is_g711(demo, law, stream):
    linear = np.frombuffer(demo.speak(sample_rate=8000).content, "<i2")
    reply = demo.speak(response_format=law, stream=stream)
    values, steps = g711(reply.content, law)
    assert (reply.headers["x-sample-rate"], len(values), abs(linear).max() > 3000) == ("8000", len(linear), True)
    assert (abs(values - linear) <= steps).all()


def test_subtitles_come_with_and_without_events(demo):
    fields = {"input": "Good day. [pause:2s] It is late.", "markup": "tags", "subtitles": "srt"}
    whole = demo.speak(**fields).json()
    *deltas, done = sse_events(demo.speak(**fields, stream=True))
    first, second = whole["segments"]
    assert (first["text"], second["text"]) == ("Good day.", "It is late.")
    audio = samples(base64.b64decode(whole["audio"]))
    pause = audio[round(first["end_s"] * 24_000) + 24 : round(second["start_s"] * 24_000) - 24]
    assert (len(pause) / 24_000, pause.any()) == (pytest.approx(2, abs=0.05), False)
    assert whole["subtitles"].startswith("1\n00:00:00,000 --> ")
    assert (done["segments"], done["subtitles"]) == (whole["segments"], whole["subtitles"])
    assert next(delta["segments"] for delta in deltas if "segments" in delta)[0] == first


def test_a_lexicon_and_markdown_change_what_is_read(demo):
    marked = demo.speak(input="**Hi** SQL.", markup="markdown", lexicon={"SQL": "sequel"})
    np.testing.assert_allclose(samples(marked.content), samples(demo.speak(input="Hi sequel.").content), atol=STEP)


def test_warnings_reach_every_kind_of_client(demo):
    fields = {"initial_codec_chunk_frames": 4, "seed": -2}
    text = "Hi 世界 there."
    reply = demo.speak(input=text, **fields)
    warnings = json.loads(reply.headers["x-warnings"])
    assert reply.headers["x-warnings"].isascii()
    assert [any(word in x for x in warnings) for word in ("initial_codec", "skip")] == [True] * 2
    first, *_, done = sse_events(demo.speak(input=text, **fields, stream=True))
    assert first["warnings"] == done["warnings"] == warnings
    with demo.socket() as socket:
        send(socket, "session.config", **fields)
        send(socket, "input.text", text=text)
        send(socket, "input.done")
        (start, done), _ = read_until(socket, "audio.done")
    assert (start["warnings"], done["warnings"]) == (warnings[:1], warnings)
    assert "x-warnings" not in demo.speak().headers


@pytest.mark.parametrize("audio_format", MEDIA_TYPES)
def test_a_stream_that_never_ends_fails_in_the_clients_sight(demo, audio_format):
    fields = RUNAWAY | {"response_format": audio_format}
    with pytest.raises(httpx2.RemoteProtocolError, match="incomplete"):
        demo.speak(**fields, stream_format="audio")
    *deltas, last = sse_events(demo.speak(**fields, stream_format="sse"))
    assert ({event["type"] for event in deltas}, last["type"]) == ({"speech.audio.delta"}, "speech.audio.error")


def test_events_that_end_in_an_error_are_logged_and_counted_as_that_error(demo):
    failures = demo.metric("responses_total", status="500")
    reply = demo.speak(**RUNAWAY, stream_format="sse")
    until(lambda: f"{reply.headers['x-request-id']} POST /v1/audio/speech 500" in demo.log(), 20)
    assert demo.metric("responses_total", status="500") > failures


def test_the_servers_default_format_and_subtitles_apply_to_a_client_that_names_none():
    defaults = "request.audio_format=opus", "request.sample_rate=44100", "request.subtitles=vtt"
    with serve("ar_mtp", "bundled:demo_voice", *defaults) as served:
        assert served.speak(response_format=None).content[:4] == b"OggS"
        wav = served.speak(response_format="wav", stream=False).content
        assert wav[:4] == b"RIFF"
        assert sse_events(served.speak(stream_format="sse"))[-1]["subtitles"].startswith("WEBVTT")
        with served.socket() as socket:
            send(socket, "input.text", text="Hello.")
            send(socket, "input.done")
            (start, done), audio = read_until(socket, "audio.done")
    assert (start["format"], start["sample_rate"], audio[:4]) == ("opus", 48_000, b"OggS")
    assert done["audio_s"] == pytest.approx(done["segments"][-1]["end_s"], abs=0.005)


def test_a_proxy_that_speaks_http_1_0_can_tell_a_failed_stream_from_one_at_the_clients_limit(demo):
    def read(**fields):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", demo.port, timeout=120)) as connection:
            connection._http_vsn, connection._http_vsn_str = 10, "HTTP/1.0"
            connection.request("POST", "/v1/audio/speech", json.dumps(RUNAWAY | {"response_format": "pcm"} | fields))
            return connection.getresponse().read()

    assert len(read(max_new_tokens=5)) == 5 * 3840
    with pytest.raises(http.client.IncompleteRead):
        read()


def test_a_byte_stream_tells_in_its_header_of_all_the_text_that_it_will_skip(demo):
    fields = {"input": "Hi. [pause:1s] So 世界 on. [pause:1s] 你好 [pause:1s] Go. [pause:1s] ★", "markup": "tags"}
    streamed, whole = (json.loads(demo.speak(**fields, stream=x).headers["x-warnings"]) for x in (None, False))
    assert [warning[:17] for warning in streamed] == [f"in segment {number} of 5" for number in (2, 3, 5)]
    assert [x.partition(", ")[2][:100] for x in streamed] == [x.partition(", ")[2][:100] for x in whole]
    with demo.http.stream("POST", "/v1/audio/speech", json={"input": f"{LONG} {LONG} So 世界 on."}) as reply:
        assert "will skip 2 of the text's characters" in reply.headers["x-warnings"]


def test_the_warnings_header_is_printable_and_bounded(demo):
    text = "Hi. " + "[pause:1s] So 🙂 世界 on. " * 40
    with demo.http.stream("POST", "/v1/audio/speech", json={"input": text, "markup": "tags"}) as reply:
        header = reply.headers["x-warnings"]
    assert (header.isascii(), header.isprintable(), 1500 < len(header) <= 2000) == (True, True, True)
    assert "🙂 世 界" in json.loads(header)[0]


def test_the_log_has_an_inputs_skipped_characters_and_none_of_its_words_or_errors(demo):
    demo.speak(input="Zebra ★ quokka.")
    assert "wombat" in demo.speak(input="[voice:wombat] Zebra.", markup="tags").text
    assert "wombat" in demo.speak(input="Zebra.", voice="wombat").text
    with demo.socket() as socket:
        send(socket, "session.config", voice="wombat")
        assert "wombat" in read_until(socket, "error")[0][-1]["message"]
    last = demo.speak().headers["x-request-id"]
    until(lambda: last in demo.log(), 20)
    assert [word for word in ("★", "Zebra", "quokka", "wombat") if word in demo.log()] == ["★"]


def test_the_refusal_of_instructions_says_what_to_do(demo):
    speak = functools.partial(demo.openai.audio.speech.create, model="gpt-4o-mini-tts", voice="coral", input="Hi.")
    with pytest.raises(openai.BadRequestError, match=r"Remove instructions or leave it empty.*1\.7B") as caught:
        speak(instructions="Speak cheerfully.")
    assert caught.value.param == "instructions"
    assert speak(instructions="").content


def test_no_refused_field_is_suggested(demo):
    message = demo.speak(qqq=1).json()["error"]["message"]
    assert [name in message for name in ("lexicon", "word_timestamps", "ref_audio")] == [True, False, False]


def test_other_errors_have_that_shape_too(demo):
    bodies = b"", b"[1]", b"{", b'{"input": "\xff"}', b'{"input": "\\ud800"}', b'{"input":' + b"[" * 100_000
    replies = [demo.http.post("/v1/audio/speech", content=body) for body in bodies]
    replies += [
        demo.http.post("/v1/audio/voices"),
        demo.http.post("/v1/completions"),
        demo.http.get("/v1/audio/speech"),
    ]
    assert [reply.status_code for reply in replies] == [400] * 7 + [404, 405]
    assert all(reply.json()["error"].keys() == {"message", "type", "param", "code"} for reply in replies)
    assert [model.id for model in demo.openai.models.list()] == ["demo_voice"]


def test_without_a_key_other_sites_pages_are_refused(demo):
    def status(origin, host=None):
        return demo.http.get("/v1/models", headers={"Origin": origin} | ({"Host": host} if host else {})).status_code

    assert [status(demo.url), status("http://site.example"), status("http://site.example", "site.example")] == [
        200,
        403,
        403,
    ]
    assert status("http://app.example") == 200


def test_without_a_key_only_this_machines_names_are_answered(demo, base):
    def statuses(served, host):
        paths = "/v1/audio/voices", "/metrics", "/"
        return {served.http.get(path, headers={"Host": host}).status_code for path in paths}

    for host in "other.example", f"other.example:{demo.port}", "localhost.other.example", "127.0.0.1.other.example":
        assert (statuses(demo, host), statuses(base, host)) == ({403}, {200}), host
    for host in "LocalHost", f"localhost:{demo.port}", f"[::1]:{demo.port}", "[::1]", "tts.localhost", "app.example":
        assert statuses(demo, host) == {200}, host
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade |= {"Sec-WebSocket-Key": base64.b64encode(bytes(16)), "Host": "other.example"}
    assert demo.http.get("/v1/audio/speech/stream", headers=upgrade).status_code == 403


def test_a_socket_speaks_before_its_text_ends(demo, spoken):
    with demo.socket() as socket:
        send(socket, "session.config", voice="alloy", stream_audio=True)
        for index in range(2):
            for piece in "The quick br", "own fox jumps":
                send(socket, "input.text", text=piece)
            [start], _ = read_until(socket, "audio.start")
            early = socket.recv(120)
            send(socket, "input.text", text=" over the lazy dog.")
            send(socket, "input.done")
            (done, _), rest = read_until(socket, "session.done")
            np.testing.assert_allclose(samples(early + rest), spoken, atol=STEP)
            assert (done["characters_read"], done["segments"][0]["text"]) == (len(TEXT), TEXT)
            assert (start["format"], start["utterance_index"], done["finish_reason"]) == ("pcm", index, "stop")


def test_closing_a_session_speaks_the_text_that_lacks_its_end(demo):
    with demo.socket() as socket:
        send(socket, "input.text", text="One.")
        send(socket, "input.done")
        send(socket, "input.text", text="Two.")
        send(socket, "session.close")
        events = [json.loads(message) for message in socket if isinstance(message, str)]
    ends = [(x["segments"][0]["text"], x["finish_reason"]) for x in events if x["type"] == "audio.done"]
    assert ends == [("One.", "stop"), ("Two.", "stop")]


def test_a_caller_barges_in_and_goes_on(demo, spoken):
    with demo.socket() as socket:
        for _ in range(2):
            send(socket, "input.text", text=LONG)
            send(socket, "input.done")
        read_until(socket, "audio.start")
        first = socket.recv(120)
        assert first.startswith(b"RIFF")
        while len(first) < 30 * 3840:
            first += socket.recv(120)
        send(socket, "input.cancel")
        [done], cut = read_until(socket, "audio.done")
        assert (done["finish_reason"], len(cut) < 3840 * len(LONG)) == ("abort", True)
        assert (done["total_bytes"], done["error"]) == (len(first + cut), False)
        assert done["audio_s"] == pytest.approx((len(first + cut) - 44) / 48_000)
        assert done["characters_read"] == pytest.approx(done["audio_s"] / 0.08, abs=10)  # it reads one for each frame

        for message in "junk", b"\0", '{"type": "input.text"}', '{"type": "session.config", "voice": "x"}':
            socket.send(message)
            assert json.loads(socket.recv(120))["type"] == "error"
        send(socket, "input.text", text=TEXT)
        send(socket, "input.text", text="x" * 4096)
        send(socket, "input.done")
        send(socket, "input.done")
        send(socket, "session.close")
        events, audio = read_until(socket, "session.done")
        assert sorted(event["type"] for event in events) == ["audio.done", "audio.start", "error", "session.done"]
        np.testing.assert_allclose(decode(audio)[0], spoken, atol=2 * STEP)
        assert [json.loads(message)["total_sentences"] for message in socket] == [0]
    demo.wait_until_idle()


def test_the_key_guards_everything_but_health_and_the_page(base):
    for header in "", "Bearer wrong", "s3cret", "Bearer é".encode():
        for path, status in {
            "/v1/models": 401,
            "/metrics": 401,
            "/v1/models?api_key=s3cret": 401,
            "/health": 200,
            "/": 200,
        }.items():
            assert base.http.get(path, headers={"Authorization": header}).status_code == status
    with pytest.raises(openai.AuthenticationError):
        base.openai.with_options(api_key="x").audio.speech.create(model="tts-1", voice="alloy", input="Hi")
    assert httpx2.post(f"{base.url}/health", trust_env=False).status_code == 401
    assert base.http.put("/v1/audio/speech").headers["allow"] == "POST"
    with pytest.raises(Exception, match="HTTP 401"):
        base.socket("?api_key=x", additional_headers={})
    for query, headers in ("", base.headers), ("?api_key=s3cret", {}):
        with base.socket(query, additional_headers=headers) as socket:
            send(socket, "ping")
            assert json.loads(socket.recv(120)) == {"type": "pong"}


def test_every_way_to_clone_gives_the_engines_audio(base):
    sound = wav_bytes(GOLDENS["xvector"]["ref_audio"], 24_000)
    inline, vector = base64.b64encode(sound).decode(), GOLDENS["xvector"]["speaker_embedding"]
    fields = [
        {"ref_audio": sound, "ref_text": "Hi."},
        {"ref_audio": sound},
        {"ref_audio": (GOLDENS["xvector"]["ref_audio"], 24_000)},
    ]
    requests = [Request(text="Hello.", seed=1, max_tokens=4, **own) for own in fields]
    in_context, embedded, exact = (result.audio for result in load("ar_mtp", TINY_BASE).generate(requests))
    form = {"name": "vector", "speaker_embedding": json.dumps(vector.tolist())}
    assert base.http.post("/v1/audio/voices", data=form).json()["success"]
    for fields, expected in [
        ({"ref_audio": inline, "ref_text": "Hi.", "voice": "alloy", "task_type": "Base"}, in_context),
        ({"references": [{"audio_path": f"data:audio/wav;base64,{inline}", "text": "Hi."}]}, in_context),
        ({"ref_audio": inline, "ref_text": "Hi.", "x_vector_only_mode": True}, embedded),
        ({"speaker_embedding": vector.tolist()}, exact),
        ({"voice": {"id": "vector"}}, exact),
    ]:
        np.testing.assert_allclose(samples(base.speak(**fields).content), expected, atol=STEP)
    assert base.http.delete("/v1/audio/voices/vector").json() == {"success": True}
    assert "64 finite numbers" in base.speak(speaker_embedding=[1, 2]).json()["error"]["message"]


def test_the_server_opens_no_path_and_fetches_no_url(base, tmp_path):
    (path := tmp_path / "me.wav").write_bytes(wav_bytes(*recording(1)))
    visits = base.metric("responses_total", route="/health")
    for place in str(path), path.as_uri(), f"{base.url}/health":
        for fields in {"ref_audio": place}, {"references": [{"audio_path": place}]}, {"voice": place}:
            assert base.speak(**fields).status_code == 400
    assert base.metric("responses_total", route="/health") == visits


def test_a_voice_is_private_and_changes_only_with_overwrite(base):
    def upload(name, sound, **fields):
        form = {"name": name, "consent": "c1", "ref_text": "Hi.", **fields}
        return base.http.post("/v1/audio/voices", data=form, files={"audio_sample": sound})

    heard = []
    for seed in 1, 2:
        sound = wav_bytes(*recording(seed))
        assert upload("Zoë", sound, overwrite="true").json()["voice"]["name"] == "zoë"
        heard.append(samples(base.speak(speaker="Zoë").content))
        inline = base.speak(ref_audio=base64.b64encode(sound).decode(), ref_text="Hi.")
        np.testing.assert_allclose(heard[-1], samples(inline.content), atol=STEP)
    assert heard[0].tolist() != heard[1].tolist()
    [file] = base.voices_dir.iterdir()
    assert [path.stat().st_mode & 0o777 for path in (base.voices_dir, file)] == [0o700, 0o600]
    kept = file.read_bytes()
    other = wav_bytes(*recording(3))
    clashes = upload("Zoë", other), upload("ZOË", other), upload("zoe\u0308 ", other, overwrite="False")
    assert ([reply.status_code for reply in clashes], file.read_bytes()) == ([409] * 3, kept)
    refused = upload("../out", sound), upload("a", b"text"), upload("a", wav_bytes(*recording(1, 61, 8000)))
    assert [reply.status_code for reply in refused] == [400] * 3
    assert refused[1].json()["error"]["message"].startswith("audio_sample is damaged")
    saved = [{"name": "zoë", "speaker_description": None, "ref_text": "Hi."}]
    assert base.http.get("/v1/audio/voices").json() == {
        "voices": ["zoë"],
        "saved_voices": saved,
        "uploaded_voices": saved,
        "aliases": {},
    }
    assert [base.http.delete("/v1/audio/voices/Zoë").status_code for _ in range(2)] == [200, 404]


@pytest.mark.extended
def test_a_connection_outlasts_the_five_seconds_for_which_clients_reuse_it(demo):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", demo.port, timeout=120)) as connection:
        for pause in 0, 6:
            time.sleep(pause)
            connection.request("GET", "/v1/models")
            assert json.load(connection.getresponse())["data"]
