"""What is said of a text that arrives in pieces, and where it is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirun.narrator.text.cutter import Segmenter
from omnirun.narrator.text.markdown_stream import MarkdownStripper


def unmarked(pieces):
    reader = MarkdownStripper(in_reasoning=False)
    return "".join(reader.feed(piece, last=False) for piece in pieces) + reader.feed("", last=True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<think>\n**a** <b\n</think>\nIt is *so*, __so__ ~~old~~!", "\nIt is so, so old!"),
        ("## Steps\n1. One\n  - two\n> * three\n\n---\nEnd", "Steps\n1. One\ntwo\nthree\n\n\nEnd"),
        ("```python\nx = my_name * 2*3\n```\n![A cat](a.png) [b]", "\nx = my_name * 2*3\n\nA cat b"),
        ("A `<think>` tag: 2**10, a[1][2], f[0](x), 2*(3+4).", "A <think> tag: 2**10, a 1 2, f 0(x), 2*(3+4)."),
        ("```ls``` lists [it](https://a.b/c_(d)).<br>\\(x\\) ##\r\n---\r\n", "ls lists it. x\n\n"),
        ("|a|b|\n|:--|--:|\n|1|2|", " a b \n\n 1 2 "),
        (r"C# is \*not\* 3 < 4, -5 > x: 你好，**世界**。", "C# is *not* 3 < 4, -5 > x: 你好，世界。"),
    ],
)
def test_what_is_said_of_markdown(text, said):
    assert unmarked([text]) == unmarked(text) == said


@settings(max_examples=400)
@given(
    parts=st.lists(
        st.sampled_from(
            [
                *"*_`#[]()|>~-\\!\n .a1A好。」",
                "<think>",
                "</think>",
                "```",
                "Mr. ",
                "](h",
                "<br>",
                "$",
                "\r",
                "~~~",
                "---",
                "<",
                "> ",
            ]
        ),
        max_size=30,
    ),
    size=st.integers(1, 5),
    limit=st.integers(4, 12),
)
def test_pieces_change_neither_the_words_nor_the_cuts(parts, size, limit):
    text = "".join(parts)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert unmarked(pieces) == unmarked([text])

    def cut(pieces):
        cutter = Segmenter(limit, every_sentence=False)
        fed = [x for piece in pieces for x in cutter.feed(piece, last=False)] + list(cutter.feed("", last=True))
        return "".join(words + "\0" * ends for words, ends in fed).split("\0")

    assert cut(pieces) == cut([text])
    assert [*filter(str.isalnum, "".join(cut(pieces)))] == [*filter(str.isalnum, text)]
    assert max(len(utterance.encode()) for utterance in cut(pieces)) <= 1.5 * limit
