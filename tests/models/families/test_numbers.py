"""Digits and symbols, spelled out for a talker that cannot read them."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirun.models.families.qwen3_speech.numbers import spelled_out


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Room 101, at 7.", "Room one hundred one, at seven."),
        ("1,250,000 or 1,2", "one million two hundred fifty thousand or one, two"),
        ("In 1984 and 2005", "In nineteen eighty four and two thousand five"),
        ("3.14, 007 and 0", "three point one four, zero zero seven and zero"),
        ("the 1st, 12th, 20th and 23rd", "the first, twelfth, twentieth and twenty third"),
        ("$1, $20 or 5%", "one dollar, twenty dollars or five percent"),
        ("MP3s at 10:30", "MP three s at ten thirty"),
        (
            "-5°C, 1 °F or (\u22122.5°)",
            "minus five degrees Celsius, one degree Fahrenheit or (minus two point five degrees)",
        ),
        ("$7.4 million, £20, €1bn", "seven point four million dollars, twenty pounds, one billion euros"),
        ("$3.50, £0.01, 2 € or -$4.00", "three dollars and fifty cents, one penny, two euros or minus four dollars"),
        ("the 1980s, 90s, 1900s and 2000s", "the nineteen eighties, nineties, nineteen hundreds and two thousands"),
        ("In 1905 or 1500", "In nineteen oh five or fifteen hundred"),
        ("9:00, 9:05, 9:00 pm, 14:00", "nine o'clock, nine oh five, nine pm, fourteen hundred"),
        ("COVID-19, 5\u20137, .5, 1.2.3", "COVID-nineteen, five to seven, point five, one point two point three"),
        ("1/2, 3/4, ½, 24/7", "one half, three quarters, one half, twenty four/ seven"),
        ("R&D: 1+1 = 2, #1", "R and D: one plus one equals two, number one"),
        ("9" * 5000, " ".join(["nine"] * 5000)),
    ],
    ids=lambda text: text[:20],
)
def test_numbers_are_spelled_out(written, said):
    assert spelled_out(written) == said


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*"019,.$€%s a-:/°C&#(\n", "th", "00", " million", " pm", "1.50"]), max_size=9))
def test_a_number_is_not_spelled_before_it_has_ended(pieces):
    text = "".join(pieces)
    readings = [*(spelled_out(text[:end], last=False) for end in range(len(text) + 1)), spelled_out(text)]
    assert not re.search("[0-9]", readings[-1])
    for earlier, later in itertools.pairwise(readings):
        assert later.startswith(earlier)
