"""Text that arrives in pieces gets the tokens of the whole text, with the published vocabulary."""

import itertools
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirun.config.schema import ModelConfig
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.loading.checkpoint import find_checkpoint
from tests.helpers.support import REFERENCE, TINY_TTS, copy_checkpoint

ENGLISH = (
    "Well, they're   unbelievably late: I'VE paid $1,234.50!!\n\nThe cafe\u0301's internationalization isn't done... "
)
CHINESE = "其实我真的有发现我是一个特别善于观察别人情绪的人。中华人民共和国成立于1949年，北京大学的学生们都知道"


@pytest.fixture(scope="module", params=["tiny", "published"])
def tokenizers(request, tmp_path_factory):
    folder = copy_checkpoint(TINY_TTS, tmp_path_factory.mktemp("vocabulary") / "model")
    if request.param == "published":
        if not REFERENCE.is_dir():
            pytest.skip("needs the folder OMNIRUN_REFERENCE")
        for name in ("vocab.json", "merges.txt"):
            shutil.copyfile(REFERENCE / "published" / "text_tokenizer" / name, folder / name)
    ours = SpeechTokenizer(find_checkpoint(ModelConfig(path=str(folder)), with_weights=False))
    return ours, transformers.Qwen2Tokenizer.from_pretrained(folder)


def streamed(tokenizer, pieces):
    feed = tokenizer.stream()
    return [feed(piece, False) for piece in pieces] + [feed("", True)]


@pytest.mark.parametrize("text", [ENGLISH, CHINESE], ids=["english", "chinese"])
def test_every_cut_point(tokenizers, text):
    ours, theirs = tokenizers
    whole = theirs.encode(text)
    for cut in range(len(text) + 1):
        first, *rest = streamed(ours, [text[:cut], text[cut:]])
        assert [*first, *itertools.chain(*rest)] == whole
        assert len(theirs.decode(first)) >= cut - (len("internationalization ") if text is ENGLISH else 7)
    assert list(itertools.chain(*streamed(ours, text))) == whole


@settings(max_examples=300)
@given(
    pieces=st.lists(
        st.text("aeinrst'SL19 .!\n\r\t\u0301\u0323é的一是中国\u1100\u1161\u11a8🙂\u2028\u0bc6\u0bbe", max_size=5),
        max_size=6,
    )
)
def test_any_pieces(tokenizers, pieces):
    ours, theirs = tokenizers
    assert list(itertools.chain(*streamed(ours, pieces))) == theirs.encode("".join(pieces))
