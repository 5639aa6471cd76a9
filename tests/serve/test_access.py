"""Other sites' pages, voice aliases, request ids and the access log, on a real server process."""

import json
import re

import httpx2
import pytest

from omnirun.cli.main import main
from tests.helpers.reference_audio import recording, wav_bytes
from tests.helpers.serving import read_until, send, serve, until
from tests.helpers.support import TINY_BASE, TINY_TTS, arguments

APP = "https://app.example"
OTHER = "https://other.example"
SPEECH = "/v1/audio/speech"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    settings = [
        f"voices_dir={tmp_path_factory.mktemp('access') / 'voices'}",
        f"server.allowed_origins=[{APP}]",
        "server.voice_aliases={Alloy: anna}",
        "+server.voice_aliases.boss=gone",
        "request.max_tokens=2",
        "request.sample_rate=44100",
    ]
    with serve("ar_mtp", TINY_BASE, *settings, key="s3cret") as served:
        sample = wav_bytes(*recording(1))
        served.openai.audio.voices.create(name="anna", consent="c1", audio_sample=sample, type="audio_sample")
        yield served
        assert "Traceback" not in served.log()


def keyless(served, method, path, **headers):
    return httpx2.request(method, served.url + path, headers=headers, trust_env=False)


def test_a_listed_site_passes_its_preflight_and_can_read_errors(served):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = keyless(served, "OPTIONS", SPEECH, Origin=APP, **asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, APP)
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    assert "access-control-allow-origin" not in keyless(served, "OPTIONS", SPEECH, Origin=OTHER, **asked).headers

    replies = [served.http.post(SPEECH, json=body, headers={"Origin": APP}) for body in ({"input": "Hi."}, {})]
    replies.append(keyless(served, "POST", SPEECH, Origin=APP))
    assert [reply.status_code for reply in replies] == [200, 400, 401]
    for reply in replies:
        assert reply.headers["access-control-allow-origin"] == APP
        exposed = set(reply.headers["access-control-expose-headers"].lower().split(", "))
        assert exposed >= {"x-request-id", "x-sample-rate", "x-warnings", "retry-after"}


def test_a_socket_obeys_the_same_list(served):
    for origin in APP, served.url, None:
        with served.socket(origin=origin) as socket:
            assert socket.response.headers["x-request-id"]
    with pytest.raises(Exception, match="HTTP 403"):
        served.socket(origin=OTHER)


def test_an_alias_is_its_voice_on_the_route_in_a_tag_and_on_the_socket(served):
    def on_socket(voice):
        with served.socket() as socket:
            send(socket, "session.config", voice=voice, seed=1)
            send(socket, "input.text", text="Hello.")
            send(socket, "input.done")
            return read_until(socket, "session.done")[1]

    for speak in (
        lambda voice: served.speak(voice=voice).content,
        lambda voice: served.speak(input=f"[voice:{voice}] Hello." if voice else "Hello.", markup="tags").content,
        on_socket,
    ):
        assert speak("alloy") == speak("anna") != speak("")
    anna = served.speak(voice="anna").content
    assert served.speak(voice="anna", speaker="p225").content == anna  # as in an input file
    assert served.speak(voice="nova", speaker="anna").content == anna
    assert "maps 'boss' to the unknown voice 'gone'" in served.speak(voice="boss").json()["error"]["message"]
    assert served.http.get("/v1/audio/voices").json()["aliases"] == {"alloy": "anna", "boss": "gone"}
    sample = {"audio_sample": wav_bytes(*recording(1))}
    hidden = served.http.post("/v1/audio/voices", data={"name": "ALLOY"}, files=sample)
    assert (hidden.status_code, "is an alias" in hidden.text) == (400, True)


@pytest.mark.parametrize(("audio_format", "rate"), [("wav", 44_100), ("opus", 48_000), ("ulaw", 8000)])
def test_the_default_rate_gives_way_to_the_format(served, audio_format, rate):
    whole = served.speak(response_format=audio_format, subtitles="vtt").json()
    assert whole["sample_rate"] == rate
    pcm = served.speak(sample_rate=rate).content
    assert len(pcm) / 2 / rate == pytest.approx(whole["segments"][-1]["end_s"], abs=0.005)


def test_the_log_has_each_requests_id_and_none_of_its_text(served):
    replies = {
        "GET /v1/models 200": served.http.get("/v1/models?private=1", headers={"X-Request-Id": "mine-1"}),
        "POST /v1/audio/speech 400": served.speak(input="private", voice="private"),
        "DELETE /v1/audio/voices/{name} 404": served.http.delete("/v1/audio/voices/private"),
        "GET - 404": served.http.get("/private%0Aline", headers={"X-Request-Id": "private words"}),
        "GET - 401": keyless(served, "GET", "/v1/models", **{"X-Request-Id": "private" * 20}),
    }
    ids = [reply.headers["x-request-id"] for reply in replies.values()]
    assert (ids[0], len(set(ids))) == ("mine-1", 5)
    lines = [re.escape(f"Z {id} {line} ") + r"\d+ ms\n" for id, line in zip(ids, replies, strict=True)]
    until(lambda: all(re.search(line, served.log()) for line in lines), 20)
    assert [word for word in ("private", "s3cret") if word in served.log()] == []


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        *(
            (f"server.allowed_origins={json.dumps([origin])}", "no browser sends the origin")
            for origin in ("app.example", f"{APP}/", f"{APP}:443", "https://*.example", "null")
        ),
        ("server.allowed_origins=[*]", "Set OMNIRUN_API_KEY"),
        ("+server.voice_aliases.alloy=nobody", "maps 'alloy' to the unknown voice 'nobody'"),
    ],
)
def test_a_setting_that_could_not_work_stops_the_start(setting, cause, capsys, monkeypatch):
    monkeypatch.delenv("OMNIRUN_API_KEY", raising=False)
    settings = arguments("ar_mtp", TINY_TTS, "task=serve", "server.port=0", setting, mode="pytorch")
    assert main(["+runner=ar_mtp", *settings]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "allow_anyone", "starts"), [("", False, False), ("s3cret", False, True), ("", True, True)]
)
def test_other_machines_are_served_only_with_a_key_or_on_purpose(key, allow_anyone, starts, capsys, monkeypatch):
    monkeypatch.delenv("OMNIRUN_API_KEY", raising=False)
    if key:
        monkeypatch.setenv("OMNIRUN_API_KEY", key)
    settings = "server.host=0.0.0.0", "server.port=0", f"server.allow_anyone={allow_anyone}"
    assert main(["+runner=ar_mtp", "task=serve", "model.path=./absent", *settings]) == 2  # so it never serves
    assert ("absent" if starts else "or server.allow_anyone=true") in capsys.readouterr().err
