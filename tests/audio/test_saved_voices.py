"""Saved voices on a model that has only voices of its own. tests/models/families/test_cloning.py has the others."""

from omnirun import Request
from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import Voice, VoiceFolder
from tests.helpers.reference_audio import recording
from tests.helpers.support import TINY_TTS, load


def test_a_model_that_cannot_clone_refuses_a_saved_voice_and_keeps_its_own(tmp_path):
    folder = VoiceFolder(str(tmp_path))
    voice = Voice(read_reference(recording(1)), "Hi.")
    folder.save("me", voice, overwrite=False)
    with load("ar_mtp", TINY_TTS, f"voices_dir={tmp_path}") as engine:
        assert "me" not in engine.voices()
        own = engine.voices()[0]
        folder.save(own, voice, overwrite=False)  # another model may have a saved voice of that name
        saved, spoken = engine.generate([Request(text="Hi.", voice=name, max_tokens=3) for name in ("Me", own)])
    assert saved.error == "'Me' is a saved voice, and this model cannot clone one. Use one of its own."
    assert spoken.error is None
