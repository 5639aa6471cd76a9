"""The playground in Chromium, on a real server of each runner. The reference is what the API gives a Python client."""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import os
import shutil
import threading

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from omnirun.request.voices import VoiceFolder
from tests.helpers.omni_requests import FRAMES, TOKENS
from tests.helpers.reference_audio import recording, wav_bytes
from tests.helpers.serving import samples, serve, until
from tests.helpers.support import TINY_BASE
from tests.helpers.tiny_chat import DICTATION, TinyChat

pytestmark = pytest.mark.extended

TEXT = "The quick brown fox jumps over the lazy dog."
MARKUP = "<img src=x onerror=alert(1)>"
KEY = "s3cret"
RATE = 24_000
STEP = 1.1 / 32767
TIMEOUT_MS = 120_000
PHONE = {"width": 320, "height": 640}

NOTE_WHAT_PLAYS = """
    window.played = [];
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (when, offset) {
        played.push({when, offset, samples: [...this.buffer.getChannelData(0)]});
        start.call(this, when, offset);
    };"""
# A network that delivers a stream's first audio, and holds the rest until the test calls `release()`.
HOLD_THE_STREAM = """() => {
    const released = new Promise(resolve => window.release = resolve);
    const realFetch = fetch;
    window.fetch = async (...args) => {
        window.fetch = realFetch;
        const [first, ...rest] = (await (await realFetch(...args)).text()).split(/(?<=audio":"[^"]+"[^\\n]*\\n\\n)/);
        async function start(stream) {
            stream.enqueue(new TextEncoder().encode(first));
            await released;
            stream.enqueue(new TextEncoder().encode(rest.join("")));
            stream.close();
        }
        return new Response(new ReadableStream({start: stream => void start(stream)}));
    };
}"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium") and "CI" not in os.environ:
        pytest.skip("needs chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    flags = ["--use-fake-device-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """A new tab, in which no script may fail and nothing may break the page's content security policy."""
    with browser.new_context(permissions=["microphone"]) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
    assert errors == []


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The origins of two other sites, each with an empty page."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<!doctype html><title>Another site</title>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with contextlib.ExitStack() as stack:
        origins = {}
        for name in "allowed", "other":
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            origins[name] = f"http://127.0.0.1:{server.server_port}"
        yield origins


@pytest.fixture(scope="module")
def talker(browser, sites, tmp_path_factory):
    """A model that clones, behind a key. Its weights are random, so each text runs to the limit of 12 frames."""
    voices = tmp_path_factory.mktemp("voices")
    origins = f"server.allowed_origins=['{sites['allowed']}']"
    settings = "request.max_tokens=12", "request.seed=1", "server.max_text=100", f"voices_dir={voices}", origins
    with serve("ar_mtp", TINY_BASE, *settings, key=KEY) as served:
        served.voices = VoiceFolder(str(voices))
        yield served
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def omni(browser, tiny_omni):
    settings = f"request.max_tokens={TOKENS}", f"request.talker.max_tokens={FRAMES}", "request.talker.temperature=0"
    with serve("omni", tiny_omni.folder, "request.temperature=0", *settings) as served:
        yield served
        assert "Traceback" not in served.log()


def connect(page, served):
    page.goto(served.url)
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    expect(page.locator("#text")).to_be_focused()


def saved(page, take):
    """The samples in the file that the take's Save button gives."""
    with page.expect_download() as download:
        take.get_by_role("button", name="Save").click()
    audio, rate = soundfile.read(download.value.path(), dtype="int16")
    assert (rate, download.value.suggested_filename[-4:]) == (RATE, ".wav")
    return samples(audio.tobytes())


def assert_same_audio(audio, expected):
    assert np.abs(expected).max() > 100 * STEP
    np.testing.assert_allclose(audio, expected, atol=STEP)


def send(page, text):
    """Sends a message, waits for the whole answer, and returns the body that the page posted."""
    page.fill("#message", text)
    with page.expect_request("**/v1/**completions") as request:
        page.press("#message", "Enter")
    expect(page.locator("#send")).to_have_attribute("aria-disabled", "false")
    return request.value.post_data_json


def record(page, parent):
    page.click(f"{parent} .record")
    expect(page.locator(f"{parent} .record")).to_contain_text("Finish")
    expect(page.locator(f"{parent} .record")).not_to_contain_text("(0 of")


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"the Tab key never reaches {selector}")


def assert_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_the_page_asks_for_the_key_until_it_is_right(page, talker):
    policy = page.goto(talker.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    problem = page.locator("#connection-problem")
    expect(problem).to_contain_text("needs an API key. Enter the value of OMNIRUN_API_KEY")
    for key, advice in ("wrong", "refused that key"), ("ключ", "cannot send"):
        page.fill("#key", key)
        page.keyboard.press("Enter")
        expect(problem).to_contain_text(advice)
    page.fill("#key", KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#speak")).to_be_visible()
    for hidden in "#connection", "#views", "#chat-view", "#temperature":
        expect(page.locator(hidden)).to_be_hidden()


def test_only_the_pages_own_files_are_served_without_the_key(talker):
    def status(path, key):
        return talker.http.get(f"/playground/{path}", headers={"Authorization": f"Bearer {key}"}).status_code

    assert [status(path, "wrong") for path in ("main.js", "app.py", "..%2Fapp.py")] == [200, 401, 401]
    assert [status(path, KEY) for path in ("app.py", "..%2Fapp.py")] == [404, 404]


def test_each_take_plays_replays_and_saves_the_apis_audio(page, talker):
    page.add_init_script(NOTE_WHAT_PLAYS)
    connect(page, talker)
    takes = page.locator("#takes > li")
    expected = samples(talker.speak(input=TEXT).content)

    def gaps():
        """Checks the samples that were played, and returns the gaps between their pieces."""
        expect(page.locator("#speak-stop")).to_be_disabled()
        pieces = page.evaluate("played.splice(0)")
        assert_same_audio([x for piece in pieces for x in piece["samples"]], expected)
        return [b["when"] - a["when"] - len(a["samples"]) / RATE for a, b in itertools.pairwise(pieces)]

    page.fill("#text", TEXT)
    page.click("#speak")
    assert min(gaps()) > -1e-6
    takes.get_by_role("button", name="Play").click()
    assert max(map(abs, gaps())) < 1e-6
    expect(takes.locator(".length")).to_have_text(f"{len(expected) / RATE:.2f} s")
    expect(takes.locator(".warnings")).to_contain_text("max_tokens")

    page.fill("#text", MARKUP)
    page.fill("#seed", "2")
    page.fill("#speed", "1.5")
    page.click("#speak")
    expect(takes.locator(".words")).to_have_text([MARKUP, TEXT])
    assert_same_audio(saved(page, takes.first), samples(talker.speak(input=MARKUP, seed=2, speed=1.5).content))
    assert_same_audio(saved(page, takes.last), expected)
    takes.first.get_by_role("button", name="Remove").click()
    expect(takes.locator(".words")).to_have_text([TEXT])

    page.fill("#text", "😀" * 101)
    expect(page.locator("#text-count")).to_have_text("101 of 100 characters")
    page.click("#speak")
    expect(page.locator("#speak-problem")).to_contain_text("over the limit by 1.")
    expect(takes).to_have_count(1)


def test_a_late_stream_shows_buffering_and_loses_nothing(page, talker):
    connect(page, talker)
    page.evaluate(HOLD_THE_STREAM)
    page.fill("#text", TEXT)
    page.click("#speak")
    take = page.locator("#takes > li")
    expect(take.locator(".state")).to_have_text("Buffering…")
    page.evaluate("release()")
    expect(take.locator(".warnings")).to_contain_text("Playback waited for the server once")
    assert_same_audio(saved(page, take), samples(talker.speak(input=TEXT).content))


def test_the_keyboard_alone_speaks_seeks_and_saves_at_phone_width(page, talker):
    page.set_viewport_size(PHONE)
    page.goto(talker.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.press("Control+A")
    page.keyboard.type("w" * 80)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".save")).to_be_enabled()
    page.keyboard.press("Escape")
    expect(page.locator(".play")).to_have_accessible_name("Play")
    tab_to(page, ".seek")
    page.keyboard.press("Home")
    for _ in range(5):
        page.keyboard.press("PageUp")
    expect(page.locator(".seek")).to_have_attribute("aria-valuetext", "0.5 of 1.0 seconds")
    tab_to(page, ".save")
    with page.expect_download():
        page.keyboard.press("Enter")
    tab_to(page, "#settings summary")
    page.keyboard.press("Enter")
    tab_to(page, "#voice-save")
    assert_fits_a_phone(page)

    def background(scheme):
        page.emulate_media(color_scheme=scheme)
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return np.mean(json.loads(f"[{color[4:-1]}]"))

    assert background("dark") < 64 < 192 < background("light")


def test_a_voice_comes_from_a_file_or_the_microphone(page, talker, tmp_path):
    connect(page, talker)
    page.click("text=Add a voice")
    sound = wav_bytes(*recording(1))

    def save(name, content):
        file = tmp_path / f"{len(content)}.wav"
        file.write_bytes(content)
        with page.expect_file_chooser() as chooser:
            page.click("#sample .choose")
        chooser.value.set_files(file)
        page.fill("#voice-name", name)
        page.click("#voice-save")

    save(MARKUP, b"not audio")
    expect(page.locator("#voice-problem")).to_contain_text("The server says")
    save(MARKUP, bytes(17 << 20))
    expect(page.locator("#voice-problem")).to_contain_text("over the limit of 16 MB")
    page.fill("#voice-text", "Hi.")
    save(MARKUP, sound)
    expect(page.locator("#voice")).to_have_value(MARKUP)
    page.fill("#text", TEXT)
    page.click("#speak")
    cloned = talker.speak(input=TEXT, ref_audio=base64.b64encode(sound).decode(), ref_text="Hi.")
    assert_same_audio(saved(page, page.locator("#takes > li")), samples(cloned.content))

    with page.expect_event("dialog") as dialog:
        page.once("dialog", lambda dialog: dialog.dismiss())
        save(MARKUP.upper(), sound)
    assert "Replace it?" in dialog.value.message

    record(page, "#sample")
    page.fill("#voice-name", "Zoë")
    page.click("#voice-save")
    expect(page.locator("#voice")).to_have_value("zoë")
    heard = talker.voices.load("zoë").source
    assert len(heard.samples) > heard.rate / 2
    assert np.abs(heard.samples).max() > 0.01  # Chromium's fake microphone beeps
    assert talker.voices.load(MARKUP).text == "Hi."

    page.select_option("#voice", MARKUP)
    for name in MARKUP, "zoë":
        talker.voices.delete(name)
    page.click("#speak")
    expect(page.locator("#speak-problem")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_a_blocked_microphone_says_what_to_do(page, talker):
    page.context.clear_permissions()
    page.context.grant_permissions([])
    connect(page, talker)
    page.click("text=Add a voice")
    page.click("#sample .record")
    expect(page.locator("#sample .problem")).to_contain_text("blocked the microphone. Allow it")


def test_another_site_can_speak_only_if_it_is_allowed_and_has_the_key(page, talker, sites):
    def speak_from(site, key):
        page.goto(sites[site])
        script = """async ([url, key, input]) => {
            const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json"};
            const body = JSON.stringify({input, response_format: "pcm"});
            const response = await fetch(url, {method: "POST", headers, body}).catch(() => null);
            const bytes = response && [...new Uint8Array(await response.arrayBuffer())];
            return response && {status: response.status, rate: response.headers.get("X-Sample-Rate"), bytes};
        }"""
        return page.evaluate(script, [f"{talker.url}/v1/audio/speech", key, TEXT])

    reply = speak_from("allowed", KEY)
    assert (reply["status"], reply["rate"]) == (200, str(RATE))
    assert_same_audio(samples(bytes(reply["bytes"])), samples(talker.speak(input=TEXT).content))
    assert speak_from("allowed", "wrong")["status"] == 401
    assert speak_from("other", KEY) is None


def test_omni_holds_a_spoken_chat_and_speaks_a_text(page, omni):
    page.goto(omni.url)
    page.select_option("#voice", "chelsie")
    record(page, "#question")
    posted = send(page, "So")
    [question] = posted["messages"]
    assert [part["type"] for part in question["content"]] == ["audio_url", "text"]
    audio = {"voice": "chelsie", "format": "pcm16"}
    expected = omni.openai.chat.completions.create(model="m", messages=[question], audio=audio).choices[0].message
    answer = page.locator(".assistant")
    assert answer.locator(".words").text_content() == expected.content
    assert_same_audio(saved(page, answer), samples(base64.b64decode(expected.audio.data)))
    history = [question, {"role": "assistant", "content": expected.content}, {"role": "user", "content": "And?"}]
    assert send(page, "And?")["messages"] == history
    expect(answer.locator(".take")).to_have_count(2)
    assert_fits_a_phone(page)

    page.get_by_role("radio", name="Chat").press("ArrowRight")
    page.fill("#text", "Hello.")
    page.click("#speak")
    assert_same_audio(saved(page, page.locator("#takes > li")), samples(omni.speak(voice="chelsie").content))


def test_a_text_model_chats_and_the_page_outlasts_its_server(page, make_text_model):
    chat = TinyChat(make_text_model, "qwen")
    with serve("ar", chat.folder, DICTATION, "server.split_reasoning=true") as served:
        page.goto(served.url)
        answers = page.locator(".assistant")
        page.fill("#system", "Be brief.")
        for hidden in "#views", "#speak-view", "#voice", "#question", "#instructions":
            expect(page.locator(hidden)).to_be_hidden()

        first = chat.saying(f"<think>Hm.</think>{MARKUP} Köln")
        send(page, first["content"])
        expect(answers.locator(".words")).to_have_text(f"{MARKUP} Köln")
        expect(answers.locator(".reasoning p")).to_have_text("Hm.")
        expect(page.locator("main img")).to_have_count(0)

        page.fill("#max-tokens", "3")
        second = chat.saying("Oslo")
        history = [{"role": "system", "content": "Be brief."}, first]
        history += [{"role": "assistant", "content": f"{MARKUP} Köln"}, second]
        assert send(page, second["content"])["messages"] == history
        expect(answers.last.locator(".words")).to_have_text("Osl")
        expect(answers.last.locator(".warnings")).to_contain_text("Raise Max tokens")
        prompt = chat.tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        tokens = len(chat.tokenizer.encode(prompt, add_special_tokens=False)) + 3
        expect(page.locator("#chat-count")).to_have_text(f"{tokens} of 2,048 tokens")
        assert_fits_a_phone(page)

        send(page, "x" * 3000)
        expect(page.locator("#chat-problem")).to_contain_text("max_len")
        expect(page.locator("#message")).to_have_value("x" * 3000)

        page.click("#chat-clear")
        page.select_option("#raw", "raw")
        send(page, second["content"])
        expect(answers.locator(".words")).to_have_text("Osl")

    send(page, "Are you there?")
    expect(page.locator("#connection-problem")).to_contain_text("not answering. Check that omnirun is still running")
    expect(page.locator("#connect")).to_be_focused()
    expect(page.locator("#message")).to_have_value("Are you there?")
    expect(answers).to_have_count(1)


def test_stop_frees_the_server_and_a_server_that_dies_leaves_the_take(page):
    with serve("ar_mtp", "bundled:demo_voice", "request.seed=1") as served:
        page.goto(served.url)
        expect(page.locator("#text")).to_be_focused()
        expect(page.get_by_text("Add a voice")).to_be_hidden()
        take = page.locator("#takes > li").first
        page.fill("#text", " ".join([TEXT] * 90))
        page.click("#speak")
        expect(take.locator(".first")).to_contain_text("ms")
        page.click("#speak-stop")
        expect(take.locator(".warnings")).to_contain_text("Stopped before the end.")
        expect(page.locator("#speak")).to_be_focused()
        until(lambda: served.metric("responses_total", status="499") == 1)
        page.click("#speak")
        expect(take.locator(".first")).to_contain_text("ms")
    expect(page.locator("#connection-problem")).to_contain_text("not answering")
    expect(take.locator(".warnings")).to_contain_text("broke off before the end")
    assert len(saved(page, take)) > 0
