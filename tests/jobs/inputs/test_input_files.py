"""Files of requests, as people save and join them."""

import functools
import json
import os
import sys

import pytest

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.jobs.inputs.items import InputFile
from omnirun.request.request import given_fields


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return texts(InputFile(str(path), **options))


def texts(rows):
    """Each row's id, and its text or its error."""
    return [(x.id, str(x.request) if isinstance(x.request, RequestError) else x.request.text) for x in rows]


@pytest.fixture
def pipe(monkeypatch):
    def run(content, **options):
        reading_end, writing_end = os.pipe()
        with open(writing_end, "wb") as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        with open(reading_end) as file:
            monkeypatch.setattr(sys, "stdin", file)
            return texts(InputFile("-", **options))

    return run


@pytest.mark.parametrize(
    ("name", "first", "second", "ids"),
    [
        ("a.lst", "a|one", "b|two", "ab"),
        ("a.jsonl", '{"text":"one"}', '{"text":"two"}', "01"),
        ("a.txt", "one", "two", "01"),
    ],
)
def test_files_with_byte_order_marks_can_be_joined(tmp_path, name, first, second, ids):
    expected = [(ids[0], "one"), (ids[1], "two")]
    assert read(tmp_path / name, f"\ufeff{first}\n\ufeff{second}\n") == expected
    assert read(tmp_path / name, f"\ufeff{first}\r\n\ufeff\r\n\ufeff\ufeff {second}") == expected
    [(_, error)] = read(tmp_path / name, f"\ufeff{first}\ufeff{second}")
    assert "byte order mark" in error


@pytest.mark.parametrize(
    "line", ["a|Prompt.|p.wav|Home | About us", "a|Home | example.com", "a|Home | About | Contact"]
)
def test_a_bar_in_the_text_of_a_list_fails_its_row(tmp_path, line):
    [(_, error), other] = read(tmp_path / "a.lst", f"{line}\nb|Prompt.|p.wav|Fine.|truth.WAV")
    assert "A bar always starts a new column" in error
    assert other == ("b", "Fine.")


def test_a_recording_in_a_list_needs_no_suffix_if_it_is_there(tmp_path):
    (tmp_path / "voice").touch()
    assert read(tmp_path / "a.lst", "a|Prompt.|voice|Fine.|") == [("a", "Fine.")]


@pytest.mark.parametrize(
    ("content", "kind"), [("{\\rtf1\\ansi\nHello.}", "RTF"), ("1\n00:00:01,000 --> 00:00:02,000\nHello.", "SRT")]
)
def test_another_format_under_the_name_of_a_text_is_refused(tmp_path, content, kind):
    with pytest.raises(ConfigError, match=f"is {kind}"):
        read(tmp_path / "a.txt", content)


OBJECTS = [{"id": "a", "text": "Café, please."}, {"id": "b", "text": "Two."}]
LINES = "".join(f"{json.dumps(fields, ensure_ascii=False)}\n" for fields in OBJECTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.lst", "id|text\na|Café, please.\nid|text\nb|Two.\n"),
        ("a.lst", "Text | ID\nCafé, please.|a\nTwo.|b\n"),
        ("a.lst", "utt|prompt_text|prompt_wav|target_text\na|Hi.|p.wav|Café, please.\nb|Hi.|p.wav|Two.\n"),
        ("a.csv", 'Two lines\n\nid,text\na,"Café, please."\nb,Two.\n'),
        ("a.txt", "id\ttext\na\tCafé, please.\nb\tTwo.\n"),
        ("a.txt", LINES),
        ("a.ndjson", LINES),
        ("a.json", LINES),
        ("a.json", json.dumps(OBJECTS)),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.jsonl", json.dumps(OBJECTS)),
        ("a.jsonl", "\n".join(json.dumps(fields, indent=2) for fields in OBJECTS)),
    ],
)
def test_neither_a_header_nor_an_id_is_spoken(tmp_path, pipe, name, content):
    expected = [("a", "Café, please."), ("b", "Two.")]
    for data, encoding in (content, None), (content.encode("utf-16"), "latin1"), (content.encode("cp1252"), "cp1252"):
        assert read(tmp_path / name, data, encoding=encoding) == expected
        assert pipe(data, encoding=encoding) == expected


def test_a_line_that_passes_for_a_header_does_not_drop_the_lines_above_it(tmp_path):
    with pytest.raises(ConfigError, match=r"'Text,images'.*input_format=txt"):
        read(tmp_path / "a.txt", "Welcome to the shop.\nText,images\nBooks,games")


@pytest.mark.parametrize("lines", [["Name\tSentence", "a\tOne."], ["name,sentence", "a,One."], ["text", "One."]])
def test_what_may_be_a_table_is_refused_until_the_user_decides(tmp_path, pipe, lines):
    content = "\n".join(lines)
    with pytest.raises(ConfigError, match=r"looks like a table's header.*input_columns.*input_format=txt"):
        read(tmp_path / "a.txt", content)
    assert pipe(content, file_format="txt") == list(zip("01", lines, strict=True))
    prompt = lines[0].replace("\t", ",").split(",")[-1]
    assert pipe(content, columns=InputColumns({"text": prompt})) == [("0", "One.")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[\n{"text": "One."},\n]', "not valid JSON"),
        ('// Exported today\n[{"text": "One."}]', "not valid JSON"),
        ("[]", "is empty"),
        ("id,text\n", "only a header"),
    ],
)
def test_a_pipe_without_a_readable_request_is_refused(pipe, content, cause):
    with pytest.raises(ConfigError, match=cause):
        pipe(content)


@pytest.mark.parametrize("separator", ["|", "\t"])
@pytest.mark.parametrize("ids", [["intro", "end"], ["LJ001-0001", "LJ001-0002"], ["7"]])
def test_ids_without_a_header_are_not_spoken(tmp_path, pipe, separator, ids):
    content = "".join(f"{name}{separator}One, two.\n" for name in ids)
    for run in pipe, functools.partial(read, tmp_path / "a.txt"):
        with pytest.raises(ConfigError, match=r"begin with an id.*input_format=lst"):
            run(content)
        assert run(content, file_format="lst") == [(name, "One, two.") for name in ids]
        assert run(content, file_format="txt")[0] == ("0", f"{ids[0]}{separator}One, two.")


def test_a_list_is_separated_by_what_follows_its_ids(tmp_path):
    assert read(tmp_path / "a.lst", "a\tHome | About\nb\t|One\ttwo") == [("a", "Home | About"), ("b", "One\ttwo")]


@pytest.fixture
def producer(monkeypatch):
    """Writes to standard input, which stays open. It does not block, so a reader that would wait finds it ended."""
    reading_end, writing_end = os.pipe()
    os.set_blocking(reading_end, False)
    with open(reading_end) as reader, open(writing_end, "w", buffering=1) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer.write


@pytest.mark.parametrize("first", ["Hello there.", "hello", "4", "Hello, world", "[laughs] Yes."])
def test_each_line_of_a_pipe_is_read_before_the_next_is_written(producer, first):
    producer(f"\n{first}\n")
    items = iter(InputFile("-"))
    assert next(items).request.text == first
    for number in range(7):
        producer(f"Line {number}.\n")
        assert next(items).request.text == f"Line {number}."


def test_a_table_whose_title_came_alone_through_a_pipe_is_refused_at_its_header(producer):
    producer("Survey\n")
    items = iter(InputFile("-"))
    next(items)
    producer("id,text\n")
    with pytest.raises(ConfigError, match=r"line 2 looks like csv\. Add input_format=csv"):
        next(items)


@pytest.mark.parametrize(
    "lines",
    [
        ["Text, audio, video", "One, two, three"],
        ["Dear John,", "Messages,", "Thanks, Ann"],
        ["1.\tFirst", "2.\tSecond"],
        ["你好,世界", "再见,朋友"],
        ["[laughs] Yes.", "text"],
    ],
)
def test_prose_is_not_taken_for_a_table(tmp_path, pipe, lines):
    expected = [(str(index), line) for index, line in enumerate(lines)]
    assert read(tmp_path / "a.txt", "\n".join(lines)) == pipe("\n".join(lines)) == expected


def test_a_json_list_holds_texts_or_objects(tmp_path):
    *good, (_, error) = read(tmp_path / "a.json", '["One.", {"text": "Two."}, 3]')
    assert good == [("0", "One."), ("1", "Two.")]
    assert "must be a text" in error
    with pytest.raises(ConfigError, match=r"not valid JSON.*line 3"):
        read(tmp_path / "a.json", '[\n"One."\n"Two."]')
    assert read(tmp_path / "a.jsonl", '{\n{"text": "Two."}')[1] == ("1", "Two.")


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("docx", b"[Content_Types].xml"),
        ("epub", b"mimetypeapplication/epub+zip"),
        ("odt", b"mimetypeapplication/vnd.oasis.opendocument.text"),
    ],
)
def test_a_document_is_refused_with_the_command_that_converts_it(tmp_path, monkeypatch, suffix, start):
    monkeypatch.chdir(tmp_path)
    name = f"my book.{suffix}"
    (tmp_path / name).write_bytes(b"PK\3\4" + bytes(26) + start)
    with pytest.raises(ConfigError) as refusal:
        InputFile(name)
    assert str(refusal.value).endswith(f"pandoc -t gfm -f {suffix} -o '{name}.md' '{name}'")


SCHEMA = {"type": "integer"}
CHAT = {"text": None, "messages": [{"role": "user", "content": "Hi."}]}


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"speaker": "ryan"}, {"voice": "ryan"}),
        ({"speaker": "p225", "voice": "ryan"}, {"voice": "ryan"}),
        ({"text": None, "input": "Ho."}, {"text": "Ho."}),
        ({"input": "Ho.", "references": ["Ha."], "response_format": "short"}, {}),
        ({"max_new_tokens": 5, "response_format": "mp3"}, {"max_tokens": 5, "audio_format": "mp3"}),
        ({"max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2}, {"max_tokens": 5, "logprobs": 2}),
        ({"x_vector_only_mode": True, "non_streaming_mode": True}, {"clone": "embedding", "text_layout": "whole"}),
        ({"extra_params": {"top_k": 3, "top_p": 0.5}, "top_p": 0.9}, {"top_k": 3, "top_p": 0.9}),
        (
            {"speaker": "p225", "references": [{"audio_path": "/a.wav", "text": "Ha."}]},
            {"ref_audio": "/a.wav", "ref_text": "Ha."},
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        (CHAT | {"reasoning_effort": "low"}, CHAT | {"chat_template_kwargs": {"reasoning_effort": "low"}}),
    ],
)
def test_the_servers_names_for_fields_are_obeyed(tmp_path, keys, fields):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Hi."} | keys))
    [item] = InputFile(str(tmp_path / "a.jsonl"))
    expected = {"text": "Hi."} | fields
    assert given_fields(item.request) == {name: value for name, value in expected.items() if value}


def test_a_speaker_that_is_only_data_can_be_kept_so(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "Hi.", "speaker": "p225"}')
    [item] = InputFile(str(path))
    assert item.explain("unknown voice 'p225'.").endswith("add input_columns.metadata=speaker.")
    for [item] in InputFile(str(path), speaks=False), InputFile(str(path), InputColumns(metadata=("speaker",))):
        assert (item.request.voice, item.metadata) == (None, {"speaker": "p225"})


def test_a_column_is_blamed_only_for_its_own_errors(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,text,temperature,voice,split,audio\na,Hi,0.7,ryan,train,a.wav")
    [item] = InputFile(str(path))
    for error in (
        "the voice stopped before it had read all its text. Try another seed, a lower temperature or a shorter text.",
        "the prompt is too long. Shorten it or split it.",
        "the prompt holds an id beyond the vocabulary. Use ids below 5.",
    ):
        assert item.explain(error) == f"line 2: {error}"
    for column, error in (
        ("temperature", "temperature: Expected `float` >= 0.0"),
        ("voice", "unknown voice 'split'. This checkpoint has: anna."),
        ("audio", "this model cannot listen. Remove audio, or use Qwen3-Omni."),
    ):
        assert item.explain(error).endswith(f"add input_columns.metadata={column}.")
