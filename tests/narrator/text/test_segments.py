"""Cutting a long text into paragraphs and segments."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirun.narrator.text.segments import split
from omnirun.request.spoken_text import spoken_length
from tests.helpers.support import DATA

SENTENCES = (DATA / "sentences.txt").read_text().splitlines()
ENGLISH = [
    "Chapter 1",
    'Mr. J. R. Hale paid $3.50, i.e. too much, for No. 7. "Why?" she asked. It was a well-known trick... Nobody knew!',
    " ".join(SENTENCES[:12]),
    " ".join(SENTENCES[12:15]),
]
CHINESE = ["第一章", "他说：“今天下雨了。”我们没有出门！你呢？" * 9, "山不在高，有仙则名。水不在深，有龙则灵。" * 3]


def texts(text, pack=False):
    return [segment.text for segment in split(text, pack=pack)]


def test_sentences_end_where_a_reader_would_end_them():
    assert texts(ENGLISH[1]) == [
        "Mr. J. R. Hale paid $3.50, i.e. too much, for No. 7.",
        '"Why?" she asked.',
        "It was a well-known trick...",
        "Nobody knew!",
    ]
    assert texts("他说：“下雨了。”真的吗？！iPhone没电了。") == ["他说：“下雨了。”", "真的吗？！", "iPhone没电了。"]
    assert split("One. Two.\n\n* * *\n\n---\n\nThree.", pack=False) == [
        ("One.", True, False),
        ("Two.", False, False),
        ("Three.", True, True),
    ]


@pytest.mark.parametrize(
    "sentences",
    [
        ["1. Mme. Roux came.", "2. Go."],
        ["« Oui ! »", "Il part."],
        ["„Ja.“", "Er ging."],
        ["「行くの？」と聞いた。", "“好。”"],
        ["你来吗?", "来!"],
    ],
)
def test_sentences_in_other_conventions(sentences):
    assert texts(("" if spoken_length(sentences[1]) > len(sentences[1]) else " ").join(sentences)) == sentences


def test_lower_case_text_is_still_cut_at_full_stops():
    assert {text[-7:] for text in texts("then it rained, and rained. " * 40)} == {"rained."}


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        (["\u3000\u3000" + "山不在高，有仙则名。" * 3] * 3, 3),
        (['"Are you coming?" she asked.'] * 6, 6),
        (["第一章", "他走了。"], 2),
        (["CHAPTER I", "The Period", "- Milk", "- Eggs"], 4),
        (["4. You may reproduce and distribute copies of the", "   Work in any medium."], 1),
        (
            [
                "It was there, on the last page, said Mr.",
                "Lorry to the young gentleman, Charles",
                "Darnay: " + "x" * 90,
            ],
            1,
        ),
    ],
)
def test_paragraphs_without_blank_lines(lines, count):
    assert sum(segment.opens_paragraph for segment in split("\n".join(lines), pack=True)) == count


@pytest.mark.parametrize("book", [ENGLISH, CHINESE])
@pytest.mark.parametrize("width", [30, 53, 72, 80])
@pytest.mark.parametrize(("between", "indent"), [("\n\n", ""), ("\r\n \r\n\r\n", ""), ("\n", "\u3000\u3000")])
def test_a_hard_wrapped_text_equals_a_clean_one(book, width, between, indent):
    ending = "\r\n" if "\r" in between else " \n"
    wrapped = [ending.join(textwrap.wrap(x, width, initial_indent=indent if n else "")) for n, x in enumerate(book)]
    clean = split("\n\n".join(book), pack=True)
    assert sum(segment.opens_paragraph for segment in clean) == len(book) < len(clean)
    assert split(between.join(wrapped), pack=True) == split("\n".join(book), pack=True) == clean


@given(
    st.lists(
        st.tuples(st.sampled_from(["word ", "End. ", "字", "。", ", ", "\n", "x", "\n\n", "* "]), st.integers(1, 400))
    ),
    st.booleans(),
)
def test_no_word_is_lost_and_no_segment_is_too_long(runs, pack):
    text = "".join(piece * count for piece, count in runs)
    segments = texts(text, pack)
    assert list(filter(str.isalnum, "".join(segments))) == list(filter(str.isalnum, text))
    assert all(0 < spoken_length(segment) <= 300 for segment in segments)
