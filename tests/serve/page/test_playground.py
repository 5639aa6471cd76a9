"""The playground in a browser, on a real server of each runner. The reference is what the API gives a Python client."""

import base64
import contextlib
import functools
import http.server
import io
import itertools
import json
import os
import re
import shutil
import threading

import numpy as np
import pytest
import soundfile
from playwright.sync_api import Error, expect, sync_playwright

from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import VoiceFolder
from tests.helpers.firefox import firefox_tab
from tests.helpers.omni_requests import AUDIO, FRAMES, TOKENS, sound, user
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
# A network that delivers the next stream up to the first event that matches, and holds the rest until `release()`.
HOLD_THE_STREAM = """pattern => {
    const released = new Promise(resolve => window.release = resolve);
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        window.fetch = realFetch;
        const events = (await (await realFetch(path, options)).text()).split(/(?<=\\n\\n)/);
        const count = events.findIndex(event => event.match(pattern)) + 1;
        async function start(stream) {
            options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
            stream.enqueue(new TextEncoder().encode(events.slice(0, count).join("")));
            await released;
            stream.enqueue(new TextEncoder().encode(events.slice(count).join("")));
            stream.close();
        }
        return new Response(new ReadableStream({start: stream => void start(stream)}));
    };
}"""
NOTE_MICROPHONES = """
    window.microphones = [];
    const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async wanted => {
        microphones.push(await getUserMedia(wanted));
        return microphones.at(-1);
    };"""
LEFT_EDGE = """(element, character) => {
    const range = new Range();
    const index = element.firstChild.data.indexOf(character);
    range.setStart(element.firstChild, index);
    range.setEnd(element.firstChild, index + 1);
    return range.getBoundingClientRect().left;
}"""


def installed(program):
    if not shutil.which(program) and "CI" not in os.environ:
        pytest.skip(f"needs {program}")
    return shutil.which(program)


@pytest.fixture(scope="module")
def browser():
    program = installed("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--use-fake-device-for-media-stream"])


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


@pytest.fixture(scope="module")
def chat(make_text_model):
    return TinyChat(make_text_model, "qwen")


@pytest.fixture(scope="module")
def chatter(browser, chat):
    with serve("ar", chat.folder, DICTATION, "server.split_reasoning=true", "model.max_len=400") as served:
        yield served
        assert "Traceback" not in served.log()


@pytest.fixture
def choose(page, tmp_path):
    """Picks a file with the given content in the clip controls under `parent`."""
    numbers = itertools.count()

    def choose(parent, content):
        file = tmp_path / f"{next(numbers)}.wav"
        file.write_bytes(content)
        with page.expect_file_chooser() as chooser:
            page.click(f"{parent} .choose")
        chooser.value.set_files(file)

    return choose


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


def count_tokens(chat, messages):
    prompt = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return len(chat.tokenizer.encode(prompt, add_special_tokens=False))


def asks_before_reloading(page):
    """Reloads the page, unless it asks first."""
    dialogs = []

    def stay(dialog):
        dialogs.append(dialog.type)
        dialog.dismiss()

    page.on("dialog", stay)
    page.evaluate("window.isOld = true; setTimeout(() => location.reload())")
    while not dialogs:
        with contextlib.suppress(Error):  # the page is being replaced
            if not page.evaluate("window.isOld"):
                break
    page.remove_listener("dialog", stay)
    return dialogs == ["beforeunload"]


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
    page.press("#text", "Backspace")
    expect(page.locator("#speak-problem")).to_be_empty()


def test_a_late_stream_shows_buffering_and_loses_nothing(page, talker):
    connect(page, talker)
    page.evaluate(HOLD_THE_STREAM, '"audio":')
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


def test_a_voice_comes_from_a_file_or_the_microphone(page, talker, choose):
    connect(page, talker)
    page.click("text=Add a voice")
    sound = wav_bytes(*recording(1))

    def save(name, content):
        choose("#sample", content)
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


def test_a_slow_save_locks_the_form_and_replaces_a_voice_only_on_a_yes(page, talker, choose):
    connect(page, talker)
    page.click("text=Add a voice")
    uploads = []
    page.route("**/v1/audio/voices", lambda route: uploads.append(route), times=1)
    choose("#sample", wav_bytes(*recording(1)))
    page.fill("#voice-name", "slow")
    with page.expect_request("**/v1/audio/voices"):
        page.keyboard.press("Enter")
    expect(page.locator("#voice-status")).to_have_text("Saving the voice…")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.locator("#voice-save")).to_be_focused()
    for control in "#voice-name", "#voice-text", "#sample .choose", "#voice-save":
        expect(page.locator(control)).to_be_disabled()
    page.keyboard.press("Enter")
    uploads[0].continue_()
    expect(page.locator("#voice-status")).to_contain_text("slow is saved")

    choose("#sample", wav_bytes(*recording(2)))
    page.fill("#voice-name", "SLOW")
    page.fill("#voice-text", "Another.")
    for answer, text in (lambda dialog: dialog.dismiss(), None), (lambda dialog: dialog.accept(), "Another."):
        with page.expect_event("dialog"):
            page.once("dialog", answer)
            page.click("#voice-save")
        expect(page.locator("#voice-save")).to_be_enabled()
        assert talker.voices.load("slow").text == text
    talker.voices.delete("slow")


def test_a_file_that_is_chosen_while_recording_is_the_one_saved(page, talker, choose):
    page.add_init_script(NOTE_MICROPHONES)
    connect(page, talker)
    page.click("text=Add a voice")
    choose("#sample", wav_bytes(*recording(2)))
    record(page, "#sample")
    expect(page.locator("#sample audio")).to_be_hidden()
    content = wav_bytes(*recording(1))
    choose("#sample", content)
    expect(page.locator("#sample .record")).to_have_text("Record")
    assert page.evaluate("microphones.map(stream => stream.active)") == [False]
    page.fill("#voice-name", "chosen")
    page.click("#voice-save")
    expect(page.locator("#voice")).to_have_value("chosen")
    np.testing.assert_array_equal(talker.voices.load("chosen").source.samples, read_reference(content).samples)
    talker.voices.delete("chosen")


def test_reloading_asks_first_while_a_take_is_unsaved(page, talker):
    connect(page, talker)
    page.click("#speak")
    expect(page.locator(".save")).to_be_enabled()
    assert asks_before_reloading(page)
    saved(page, page.locator("#takes > li"))
    assert not asks_before_reloading(page)


def test_a_blocked_microphone_says_what_to_do_in_view(page, talker):
    page.context.clear_permissions()
    page.context.grant_permissions([])
    connect(page, talker)
    page.click("text=Add a voice")
    page.set_viewport_size({"width": 900, "height": 300})
    page.locator("#sample .record").evaluate("button => button.scrollIntoView({block: 'end'})")
    page.click("#sample .record")
    expect(page.locator("#sample .problem")).to_contain_text("blocked the microphone. Allow it")
    expect(page.locator("#sample .problem")).to_be_in_viewport(ratio=1)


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


def test_omni_answers_a_question_in_a_file_as_transformers_does(page, omni, tiny_omni, choose):
    soundfile.write(file := io.BytesIO(), sound(1.3), 16_000, "FLOAT", format="WAV")
    expected = tiny_omni.answer(*tiny_omni.prompt([user(AUDIO)], [sound(1.3)]), TOKENS, FRAMES, "chelsie")
    page.goto(omni.url)
    page.select_option("#voice", "chelsie")
    choose("#question", file.getvalue())
    send(page, "")
    answer = page.locator(".assistant")
    text = tiny_omni.tokenizer.decode(expected.token_ids, skip_special_tokens=True)
    assert answer.locator(".words").text_content() == text
    np.testing.assert_allclose(saved(page, answer), expected.waveform, atol=2 / 32767)
    expect(page.locator(".user audio")).to_be_visible()


def test_only_the_speak_view_captions_a_take(page, omni):
    def in_two_segments(route):
        """The tiny model's answers are too short to be split."""
        segments = [{"text": "One.", "start_s": 0, "end_s": 50}, {"text": "Two.", "start_s": 50, "end_s": 99}]
        body, count = re.subn(
            r'"segments":\[.*?"end_s":[^\]]*\]', f'"segments":{json.dumps(segments)}', route.fetch().text()
        )
        assert count
        route.fulfill(body=body)

    page.goto(omni.url)
    page.route(re.compile("completions|speech"), in_two_segments)
    page.evaluate("void (AudioContext.prototype.resume = AudioContext.prototype.suspend)")  # no take plays to its end
    send(page, "Hi")
    expect(page.locator(".assistant .play")).to_have_accessible_name("Pause")
    expect(page.locator(".assistant .caption")).to_be_empty()
    page.get_by_role("radio", name="Speak").check()
    page.click("#speak")
    expect(page.locator("#takes .caption")).to_have_text("One.")


@pytest.mark.parametrize("runner", ["ar", "omni"])
def test_a_model_without_a_template_continues_the_text(page, runner, chat, tiny_omni, tmp_path):
    source = chat.folder if runner == "ar" else tiny_omni.folder
    folder = shutil.copytree(source, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    talker = [f"request.talker.max_tokens={FRAMES}", "request.talker.temperature=0"] if runner == "omni" else []
    with serve(runner, folder, "request.temperature=0", *talker) as served:
        page.goto(served.url)
        expect(page.get_by_text("continues each message")).to_be_visible()
        for hidden in "#system", "#raw", "#question":
            expect(page.locator(hidden)).to_be_hidden()
        send(page, "Once upon")
        expected = served.http.post("/v1/completions", json={"prompt": "Once upon"}).json()["choices"][0]["text"]
        assert page.locator(".assistant .words").text_content() == expected != ""
        if runner == "omni":
            assert_same_audio(saved(page, page.locator(".assistant")), samples(served.speak(input=expected).content))


def test_a_text_model_chats_with_its_reasoning_apart(page, chatter, chat):
    page.goto(chatter.url)
    answers = page.locator(".assistant")
    page.fill("#system", "Be brief.")
    for hidden in "#views", "#speak-view", "#voice", "#question", "#instructions":
        expect(page.locator(hidden)).to_be_hidden()

    first = chat.saying(f"<think>Hm.</think>{MARKUP} Köln")
    send(page, first["content"])
    expect(answers.locator(".words")).to_have_text(f"{MARKUP} Köln")
    answers.get_by_text("Reasoning").click()
    expect(answers.locator(".reasoning p")).to_have_text("Hm.", use_inner_text=True)
    expect(page.locator("main img")).to_have_count(0)

    page.fill("#max-tokens", "3")
    second = chat.saying("Oslo")
    history = [{"role": "system", "content": "Be brief."}, first]
    history += [{"role": "assistant", "content": f"{MARKUP} Köln"}, second]
    assert send(page, second["content"])["messages"] == history
    expect(answers.last.locator(".words")).to_have_text("Osl")
    expect(answers.last.locator(".warnings")).to_contain_text("Raise Max tokens")
    expect(page.locator("#chat-count")).to_have_text(f"{count_tokens(chat, history) + 3} of 400 tokens")
    assert_fits_a_phone(page)
    assert asks_before_reloading(page)

    page.click("#chat-clear")
    page.select_option("#raw", "raw")
    expect(page.locator("#system")).to_be_hidden()
    send(page, second["content"])
    expect(answers.locator(".words")).to_have_text("Osl")


def test_a_full_chat_says_so_and_offers_a_new_one(page, chatter, chat):
    page.goto(chatter.url)
    problem = page.locator("#chat-problem")
    full = page.get_by_text("This chat is full")
    send(page, "x" * 400)
    expect(problem).to_contain_text("max_len")
    expect(full).to_be_hidden()
    expect(page.locator("#message")).to_have_value("x" * 400)
    page.press("#message", "Backspace")
    expect(problem).to_be_empty()

    send(page, chat.saying("A" * 100)["content"])
    expect(page.locator("#chat-count")).to_have_text("400 of 400 tokens")
    expect(page.locator(".assistant .warnings")).to_contain_text("no room")
    expect(full).to_be_in_viewport()
    send(page, "a")
    expect(full).to_be_in_viewport()
    expect(problem).to_be_empty()
    page.get_by_role("button", name="Start a new chat").click()
    expect(full).to_be_hidden()
    expect(page.locator(".message")).to_have_count(0)
    expect(page.locator("#message")).to_have_value("a")


def test_an_answer_is_selectable_while_it_streams_and_counted_when_stopped(page, chatter, chat):
    page.goto(chatter.url)
    words = page.locator(".assistant .words")
    message = chat.saying("Oslo is far")

    def begin_answer():
        page.fill("#message", message["content"])
        page.evaluate(HOLD_THE_STREAM, '"content":"[^"]')
        page.keyboard.press("Enter")
        expect(words).not_to_be_empty()
        return words.text_content()

    begun = begin_answer()
    words.select_text()
    page.evaluate("release()")
    expect(words).to_have_text("Oslo is far")
    assert page.evaluate("getSelection().toString()") == begun

    page.click("#chat-clear")
    begun = begin_answer()
    page.click("#chat-stop")
    expect(page.locator(".assistant .warnings")).to_contain_text("Stopped before the end.")
    expect(page.locator("#chat-count")).to_have_text(f"{count_tokens(chat, [message]) + len(begun)} of 400 tokens")


def test_each_paragraph_has_its_own_direction(page, chatter, talker):
    text = "Hello, world?\nשלום עולם!"
    page.goto(chatter.url)
    page.fill("#max-tokens", "1")
    send(page, text)
    speaking = page.context.new_page()
    connect(speaking, talker)
    speaking.fill("#text", text)
    speaking.click("#speak")
    for words in page.locator(".user .words"), speaking.locator("#takes .words"):
        left = {character: words.evaluate(LEFT_EDGE, character) for character in "H?ש!"}
        assert (left["H"] < left["?"], left["!"] < left["ש"]) == (True, True)


def test_a_message_that_finds_no_server_returns_before_what_is_being_typed(page, chatter):
    page.goto(chatter.url)
    calls = []
    page.route("**/completions", lambda route: calls.append(route))
    page.fill("#message", "Are you there?")
    with page.expect_request("**/completions"):
        page.keyboard.press("Enter")
    page.keyboard.type("Helo")
    page.keyboard.press("ArrowLeft")
    calls[0].abort()
    expect(page.locator("#connection-problem")).to_contain_text("not answering. Check that omnirun is still running")
    page.keyboard.type("l")
    expect(page.locator("#message")).to_have_value("Are you there?\nHello")
    expect(page.locator(".message")).to_have_count(0)


def test_stop_frees_the_server_and_the_page_outlasts_a_restart(page):
    page.set_viewport_size({"width": 900, "height": 300})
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
        page.fill("#text", "Still ")
    expect(page.locator("#connection-problem")).to_contain_text("not answering")
    page.keyboard.type("typing.")
    expect(page.locator("#text")).to_have_value("Still typing.")
    expect(take.locator(".warnings")).to_contain_text("broke off before the end")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("#connection")).to_be_in_viewport(ratio=1)

    with serve("ar_mtp", TINY_BASE, "request.max_tokens=2", f"server.port={served.port}"):
        page.press("#text", "Control+Enter")
        expect(page.locator("#connection")).to_be_hidden()
        expect(page.get_by_text("Add a voice")).to_be_visible()
        expect(page.locator("#text")).to_be_focused()
    assert len(saved(page, page.locator("#takes > li").nth(1))) > 0


def test_firefox_plays_and_saves_the_apis_audio(talker, tmp_path):
    expected = samples(talker.speak(input=TEXT).content)
    with firefox_tab(installed("firefox-esr"), installed("pulseaudio"), tmp_path) as tab:
        tab.goto(talker.url)
        tab.evaluate(NOTE_WHAT_PLAYS + "window.$ = selector => document.querySelector(selector)")
        until(lambda: tab.evaluate("!$('#connection').hidden"))
        tab.evaluate(f"$('#key').value = '{KEY}'; $('#connect').click()")
        until(lambda: tab.evaluate("!$('#speak-view').hidden"))
        tab.evaluate(f"$('#text').value = '{TEXT}'; $('#speak').click()")
        until(lambda: tab.evaluate("!$('.save').disabled && $('.seek').ariaValueText == '1.0 of 1.0 seconds'"))
        played = tab.evaluate("JSON.stringify(played.flatMap(piece => piece.samples))")
        assert_same_audio(json.loads(played), expected)
        tab.evaluate("$('.save').click()")
        file = tmp_path / "downloads" / "take-1.wav"
        until(lambda: file.exists() and file.stat().st_size == 44 + 2 * len(expected))
    assert_same_audio(samples(soundfile.read(file, dtype="int16")[0].tobytes()), expected)
