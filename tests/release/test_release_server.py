"""A client that follows the release's manual gets the same answers, perhaps with more keys."""

import pytest
from pinned import each_release, read_json, working_copy
from release_client import converse

# These answers differ on purpose, and CHANGELOG.md has the upgrade step for each.
CHANGED = {"voices: replace it with an embedding": 409}
# The pinned answers have these keys too, but neither the manual nor OpenAI's API shows them.
UNDOCUMENTED = {
    *("uploaded_voices", "success", "voice", "metrics"),
    *("utterance_index", "sentence_index", "sentence_text", "total_sentences"),
}


def differences(answer, pinned, where):
    if isinstance(pinned, dict) and isinstance(answer, dict):
        for key, value in pinned.items():
            if key in UNDOCUMENTED:
                continue
            if key in answer:
                yield from differences(answer[key], value, f"{where} / {key}")
            else:
                yield f"{where} / {key} is gone"
    elif isinstance(pinned, list) and isinstance(answer, list) and len(answer) == len(pinned):
        for index, value in enumerate(pinned):
            yield from differences(answer[index], value, f"{where} / {index}")
    elif pinned is None and where.endswith("error / code"):  # an error may gain a code, as an answer may gain a key
        return
    elif answer != (pytest.approx(pinned, abs=1e-5 + 2**-15) if isinstance(pinned, float) else pinned):
        yield f"{where} was {pinned!r}, and is {answer!r}"


@each_release
def test_routes_fields_and_messages_are_answered_as_they_were(release, tmp_path):
    answers = converse(working_copy(release, tmp_path))
    pinned = read_json(release / "answers.json") | {label: {"status": status} for label, status in CHANGED.items()}
    assert list(differences(answers, pinned, "answers")) == []
