"""A real server with +runner=omni, through OpenAI's client, against transformers."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import soundfile

from omnirun import Request
from tests.helpers.omni_requests import AUDIO, FRAMES, TOKENS, sound, user
from tests.helpers.serving import decode, read_until, samples, send, serve
from tests.helpers.support import build, load

GREEDY = {"model": "gpt-4o-audio-preview", "temperature": 0, "max_tokens": TOKENS}


@pytest.fixture(scope="module")
def served(tiny_omni):
    with serve(
        "omni", tiny_omni.folder, "request.talker.temperature=0", f"request.talker.max_tokens={FRAMES}"
    ) as served:
        yield served
        served.wait_until_idle()
        assert "Traceback" not in served.log()


def test_a_spoken_question_gets_text_and_audio_whole_and_streamed(served, tiny_omni):
    soundfile.write(file := io.BytesIO(), sound(1.3), 16_000, "FLOAT", format="WAV")
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}
    answer = tiny_omni.answer(*tiny_omni.prompt([user("So", AUDIO)], [sound(1.3)]), TOKENS, FRAMES, "chelsie")
    text, create = (
        tiny_omni.tokenizer.decode(answer.token_ids, skip_special_tokens=True),
        served.openai.chat.completions.create,
    )
    fields = GREEDY | {"messages": [user("So", part)], "modalities": ["text", "audio"]}

    message = create(**fields, audio={"voice": "Chelsie", "format": "flac"}).choices[0].message
    deltas = [x.choices[0].delta for x in create(**fields, audio={"voice": "chelsie", "format": "pcm16"}, stream=True)]
    assert message.content == message.audio.transcript == "".join(delta.content for delta in deltas) == text
    whole, codec = decode(base64.b64decode(message.audio.data))
    pieces = [samples(base64.b64decode(delta.to_dict()["audio"]["data"])) for delta in deltas[1:]]
    assert (codec, sum(len(piece) > 0 for piece in pieces) > 2) == ("flac", True)
    for audio in whole, np.concatenate(pieces):
        np.testing.assert_allclose(audio, answer.waveform, atol=2 / 32767)
    assert served.metric("encoder_num_inputs_total") == 1


def test_audio_comes_unless_only_text_is_asked_for(served):
    create, fields = served.openai.chat.completions.create, GREEDY | {"messages": [user("Hi")]}
    default, stock = (
        create(**fields, **own).choices[0].message for own in ({}, {"audio": {"voice": "alloy", "format": "wav"}})
    )
    assert base64.b64decode(default.audio.data)[:4] == b"RIFF"
    assert default.audio.data == stock.audio.data
    made = served.metric("audio_seconds_total")
    silent = create(**fields, modalities=["text"]).choices[0].message
    assert (silent.audio, silent.content, served.metric("audio_seconds_total")) == (None, default.content, made)
    assert served.http.get("/v1/audio/voices").json()["voices"] == ["ethan", "chelsie"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user({"type": "image_url", "image_url": {"url": "data:,"}})]}, "images and video"),
        ({"messages": [user({"type": "audio_url", "audio_url": {"url": "./q.wav"}})]}, "opens no path"),
        ({"messages": [user({"type": "input_audio", "input_audio": {"data": "AAAA"}})]}, "audio is damaged"),
        ({"messages": [user({"type": "input_audio", "input_audio": "AAAA"})]}, "lacks its recording"),
        ({"messages": [user({"type": "file"})]}, "a part of a message must be"),
        ({"audio": {"voice": "nobody"}}, "unknown voice"),
        ({"audio": {"format": "midi"}}, "audio.format cannot be 'midi'. Choose from: aac, "),
    ],
)
def test_refusals(served, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        served.openai.chat.completions.create(**GREEDY, messages=[user("Hi")], extra_body=fields)


def test_the_card_says_what_each_stage_can_do(served):
    [card] = served.http.get("/v1/models").json()["data"]
    abilities = {name: card[name] for name in ("speaks", "chats", "listens", "clones", "max_text")}
    assert abilities == {"speaks": True, "chats": True, "listens": True, "clones": False, "max_text": 4096}


def test_the_speech_routes_use_the_talker_alone_beside_chats(served, tiny_omni):
    request = Request(text="Good day to you.", voice="chelsie", temperature=0, max_tokens=FRAMES)
    [alone] = load("ar_mtp", tiny_omni.folder, mode="kernels").generate([request])
    fields = GREEDY | {"messages": [user("Hi")]}

    def chat():
        return served.openai.chat.completions.create(**fields).choices[0].message.audio.data

    def speak():
        return samples(served.speak(input=request.text, voice="chelsie").content)

    def cancel_and_speak():
        with served.socket() as socket:
            send(socket, "session.config", voice="chelsie", stream_audio=True)
            send(socket, "input.text", text="Never mind all that, ")
            read_until(socket, "audio.start")
            send(socket, "input.cancel")
            read_until(socket, "audio.done")
            send(socket, "input.text", text=request.text)
            send(socket, "input.done")
            return samples(read_until(socket, "session.done")[1])

    answer = decode(base64.b64decode(chat()))[0]
    with ThreadPoolExecutor(9) as pool:
        futures = [(job, pool.submit(job)) for job in [chat, speak, cancel_and_speak] * 3]
    for job, future in futures:
        if job is chat:
            np.testing.assert_allclose(decode(base64.b64decode(future.result()))[0], answer, atol=2 / 32767)
        else:
            np.testing.assert_allclose(future.result(), alone.audio, atol=2 / 32767)


def test_closing_the_pipeline_aborts_the_talkers_own_requests(tiny_omni):
    assembly = build("omni", tiny_omni.folder)
    live = assembly.speech_engine().open()
    assembly.engine.close()
    assert not assembly.stages[1].loop.requests
    assert [chunk.finish_reason for chunk in live] == ["abort"]


def test_a_chats_audio_takes_the_speech_fields_and_gives_warnings(served):
    def choice(**audio):
        body = GREEDY | {"messages": [user("Hi")], "audio": audio}
        return served.http.post("/v1/chat/completions", json=body).json()["choices"][0]

    plain = choice(format="pcm16")
    telephone = choice(format="ulaw", initial_codec_chunk_frames=3)
    seconds = len(base64.b64decode(plain["message"]["audio"]["data"])) / 48_000
    audio = telephone["message"]["audio"]
    assert len(base64.b64decode(audio["data"])) / 8000 == pytest.approx(seconds, abs=0.005)
    assert audio["segments"][-1]["end_s"] == pytest.approx(seconds, abs=0.005)
    assert "initial_codec_chunk_frames" in telephone["warnings"][0]
    completion = served.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).json()
    assert "warnings" not in completion["choices"][0]


def test_the_openapi_document_describes_the_bodies(served):
    document = served.http.get("/openapi.json").json()

    def accepts(path, body):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)

    for path, good, bad in [
        ("/v1/audio/speech", {"input": "Hi.", "max_new_tokens": 1}, {"speed": 5}),
        ("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 1}, {"audio": {"format": "midi"}}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, {"colour": 1}),
        ("/v1/embeddings", {"input": ["Hi"]}, {"pooling": "max"}),
    ]:
        assert (accepts(path, good), served.http.post(path, json=good).status_code) == (True, 200)
        assert (accepts(path, good | bad), served.http.post(path, json=good | bad).status_code) == (False, 400)
    assert all("requestBody" in path["post"] for path in document["paths"].values() if "post" in path)
    references = re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))
    assert set(references) == document["components"]["schemas"].keys()
