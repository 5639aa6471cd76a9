"""Files of requests, as people save and join them."""

import pytest

from omnirun.errors import ConfigError, RequestError
from omnirun.tasks.inputs import InputFile


def read(path, content):
    """Each row's id, and its text or its error."""
    path.write_text(content, encoding="utf-8")
    rows = InputFile(str(path))
    return [(x.id, str(x.request) if isinstance(x.request, RequestError) else x.request.text) for x in rows]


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
