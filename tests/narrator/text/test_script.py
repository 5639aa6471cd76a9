"""Markup and the lexicon."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirun import Request
from omnirun.api import routing
from omnirun.errors import RequestError
from omnirun.narrator.text.lexicon import Respeller
from omnirun.narrator.text.markdown import without_markdown
from omnirun.narrator.text.markdown_stream import MarkdownStripper
from omnirun.narrator.text.script import script


def lines(text, **fields):
    found = script(Request(text=text, **{"markup": "tags", **fields}), cuts=True)
    return [(line.text, round(line.pause_s, 6), line.voice) for line in found]


def test_tags_give_pauses_and_voices():
    text = (
        "[pause:1s]He came. [Pause: 250 ms][pause:.5]She left. [Laughs]\r\n"
        '[voice:Ann] "Wait." [voice: Old Tom ]No.\n\nNever.\n\n* * *\n\n[voice:Ann]Later.\n\n[pause:0]Now. [pause:2s]'
    )
    assert lines(text) == [
        ("He came.", 1, None),
        ("She left. [Laughs]", 0.75, None),
        ('"Wait."', 0.6, "Ann"),
        ("No.", 0, "Old Tom"),
        ("Never.", 0.6, "Old Tom"),
        ("Later.", 1.8, "Ann"),
        ("Now.", 0, "Ann"),
        ("", 2, None),
    ]


@pytest.mark.parametrize("symbol", ["&", "%", "+ $", "🙂"])
def test_a_symbol_between_tags_is_spoken_as_in_plain_text(symbol):
    assert lines(f"A [pause:1s] {symbol} [pause:1s] B") == [("A", 0, None), (symbol, 1, None), ("B", 1, None)]
    assert lines(f"{symbol}[voice:x]B[voice:y]{symbol}") == [(symbol, 0, None), ("B", 0, "x"), (symbol, 0, "y")]
    assert lines(f"A [voice:x]\n\n{symbol}\n\n[voice:y], [voice:z] B") == [("A", 0, None), ("B", 1.8, "z")]


def test_plain_text_stays_plain():
    assert lines("One [pause:9s] *two*.", markup="plain") == [("One [pause:9s] *two*.", 0, None)]


@pytest.mark.parametrize(
    ("fields", "pauses"),
    [({}, [0, 0.6, 1.8]), ({"speed": 2}, [0, 0.3, 0.9]), ({"paragraph_pause_s": 1, "speed": 2}, [0, 1, 3])],
)
def test_a_scene_break_is_three_paragraph_pauses(fields, pauses):
    assert [pause for _, pause, _ in lines("---\n\nOne.\n\nTwo.\n\n* * *\n\nThree.", **fields)] == pauses


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("One.\n[pause:1,5s] Two.", r"'\[pause:1,5s\]' in line 2 cannot be read"),
        ("One. [pause] Two.", "cannot be read"),
        ("One. [pause:-1s] Two.", "cannot be read"),
        ("One. [pause:1s Two.", "cannot be read"),
        ("One. [pause 2s] Two.", r"'\[pause 2s\]' in line 1"),
        ("[voice=ann] One.", "cannot be read"),
        ("[voice:ann] One. [/voice]", "cannot be read"),
        ("[voice:] One.", r"Write it as \[voice:NAME\]"),
        ("[voice:ann One.", "cannot be read"),
        ("One. [pause:40s][pause:21s] Two.", "a pause of 61 s"),
        ("One. [pause:60s]" * 11, "add up to 660 s"),
        ("".join(f"[voice:v{n}] Hi." for n in range(65)), "more than 64 voices"),
    ],
)
def test_a_tag_that_cannot_be_obeyed_is_refused(text, cause):
    with pytest.raises(RequestError, match=cause):
        lines(text)


def test_paragraphs_count_toward_the_limit_on_pauses():
    with pytest.raises(RequestError, match="add up to 1800 s"):
        lines("A\n\n*\n\n" * 60 + "Go.", markup="plain", paragraph_pause_s=10)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("<think>Hm.</think>Use `<think>` here.\n\nClose with `</think>`.", "Use <think> here. Close with </think>."),
        ("It ended [sic](he said. More came.", "It ended [sic](he said. More came."),
        (
            "[Part 2](#part-2), [a guide][g], [wiki](https://x.org/a_(b)_c)\n\n[g]: https://x.org",
            "Part 2, a guide, wiki",
        ),
        ("<!-- cut -->\n<p align=center><img src=a.png>Tom &amp; Jo</p>\n\n# One&nbsp;two {#ch1}", "Tom & Jo One two"),
        ("- [x] Done[^1]<br>now ![a *cat*](c.png)\n\n[^1]: Really.", "Done now a cat Really."),
        ("--- \n# About\ntitle: A\n\ndate: B\n---\nOne.\n* * *\nTwo, my_name, 2 * 3.", "One. ⁂ Two, my_name, 2 * 3."),
        ("Write `[pause:1s]`, or [pause] a while.", "Write [pause:1s], or [pause] a while."),
    ],
)
def test_markdown_is_spoken_as_it_would_be_shown(written, said):
    assert " ".join(without_markdown(written).split()) == said


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("**提示：**请先关上盖子。", "提示：请先关上盖子。"),
        (
            'これは**「重要」**です。他说*"好"*了，~~旧。~~新，__注：__看',
            'これは「重要」です。他说"好"了，旧。新，注：看',
        ),
        ("**注意(1)**는 变量_名称_值", "注意(1)는 变量_名称_值"),
    ],
)
def test_emphasis_needs_no_spaces_in_scripts_that_have_none(written, said):
    assert without_markdown(written) == MarkdownStripper(in_reasoning=False).feed(written, last=True) == said


@pytest.mark.parametrize(
    ("whole", "broken", "cause"),
    [
        ("- " * 49 + "word", "- " * 50 + "word", "The limit is 49 levels of lists"),
        ("> " * 99 + "word", "> " * 100 + "word", "or 99 of quotes"),
        ("<!-- a -->\nword", "<!-- a\nword", "<!-- that is never closed"),
        ("<style>a</style>\nword", "<style>a -->\nword", "<style> that is never closed"),
        ("1. a | b\n   --|--\n   c | word", "a | b\n--|--\nc | d | word", "more cells than its head"),
        ("a | b\n--|--\nc | `d \\| word`", "a | b\n--|--\nc | `d | word`", r"write \\\| for a bar"),
    ],
    ids=lambda text: text[:12],
)
def test_markdown_that_would_lose_words_is_refused(whole, broken, cause):
    assert without_markdown(f"{whole}\n\nEnd.").split()[-2:] == ["word", "End."]
    with pytest.raises(RequestError, match=cause):
        without_markdown(f"{broken}\n\nEnd.")


@pytest.mark.parametrize("hidden", ["<!-- old\n\n- badges\n\n<img> -->", "<STYLE>\na {}\n\nb {}\n</style>"])
def test_hidden_html_may_span_a_blank_line(hidden):
    assert without_markdown(f"<div>One\n{hidden} two\n</div>\n\nEnd.").split() == ["One", "two", "End."]


@pytest.mark.parametrize(("max_tokens", "num_lines"), [(0, 0), (None, 2)])
def test_a_pause_does_not_cut_a_text_that_is_only_read(speech_assembly, max_tokens, num_lines):
    request = Request(text="One.\n\nTwo.", paragraph_pause_s=1, max_tokens=max_tokens, export=["hidden"])
    text = routing.prepare(speech_assembly.loop.input_processor, request, "")
    assert len(getattr(text, "lines", [])) == num_lines


def test_a_tag_in_markdown_is_refused_and_not_spoken():
    with pytest.raises(RequestError, match="Set markup=tags"):
        without_markdown("One. [pause:2s] Two.")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_markdown_keeps_its_words_and_its_structure(ending):
    text = """---
title: A book
---
# The **first** chapter of a rather long book
See [the map](https://example.org/a_b) and `run` it, which is a line that an
editor has wrapped.
- a first item that is long enough to look like a wrapped line
- a second
1. numbered

***

Underlined
----------

| a | b |
|---|---|
"""
    assert [line[:2] for line in lines(without_markdown(text.replace("\n", ending)))] == [
        ("The first chapter of a rather long book", 0),
        ("See the map and run it, which is a line that an editor has wrapped.", 0.6),
        ("a first item that is long enough to look like a wrapped line", 0.6),
        ("a second", 0.6),
        ("1. numbered", 0.6),
        ("Underlined", 1.8),
        ("a b", 0.6),
    ]


LEXICON = {"nginx": "engine x", "US": "you ess", "New York": "noo york", "new": "nyoo", "C++": "see", "重庆": "崇庆"}


def test_a_lexicon_respells_whole_words_once():
    text = "Nginx's nginxes tell us of the US, New York, new Yorkers, renew, C++ and 去重庆吧. new"
    assert Respeller(LEXICON | {"x": "ex"}).feed(text, last=True) == (
        "engine x's nginxes tell us of the you ess, noo york, nyoo Yorkers, renew, see and 去崇庆吧. nyoo"
    )
    assert Respeller({"café": "kaffay", " ": "no"}).feed("Cafe\u0301 cafe", last=True) == "kaffay cafe"


@given(st.lists(st.sampled_from(["New", " ", "York", "n", "ginx", "U", "S", "C", "+", "重", "庆", ".", "ew"])))
def test_a_lexicon_does_not_depend_on_the_pieces(pieces):
    respeller = Respeller(LEXICON)
    fed = "".join(respeller.feed(piece, last=False) for piece in pieces) + respeller.feed("", last=True)
    assert fed == Respeller(LEXICON).feed("".join(pieces), last=True)
