"""Finds the voice that a request asks to have cloned."""

import attrs

from omnirun.audio.recordings import Reference, read_reference
from omnirun.audio.voices import Voice, VoiceFolder
from omnirun.errors import RequestError
from omnirun.models.api import Prompter, Speech
from omnirun.request.payload import to_tensor
from omnirun.request.request import VOICE_FIELDS, Request, given_fields


def cloned_prompter(request: Request, speech: Speech, voices: VoiceFolder) -> Prompter | None:
    """A prompter that speaks in the request's voice, or None if there is none to clone."""
    if speech.conditioner is None:
        name = request.voice
        if name and name.lower() not in map(str.lower, speech.voices) and voices.find(name):
            raise RequestError(f"{name!r} is a saved voice, and this model cannot clone one. Use one of its own.")
        return None
    if request.voice is not None and speech.is_own_voice(request.voice):
        request = attrs.evolve(request, voice=None)  # the prompter reads it
    given = [name for name in given_fields(request) if name in VOICE_FIELDS]
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} each give a voice. Keep one.")
    if request.voice is not None:
        if speech.voices and not voices.find(request.voice):
            known = ", ".join([*speech.voices, *voices.names()])
            raise RequestError(f"unknown voice {request.voice!r}. The voices are: {known}.")
        voice = voices.load(request.voice)
    elif request.ref_audio is not None:
        voice = Voice(read_reference(request.ref_audio), None)
    elif request.speaker_embedding is not None:
        voice = Voice(to_tensor("speaker_embedding", request.speaker_embedding), None)
    elif request.ref_text is not None:
        raise RequestError("ref_text is what a recording says. Give the recording as ref_audio.")
    else:
        return None

    text = (request.ref_text or voice.text or "").strip()
    if request.clone == "in_context" and not text:
        raise RequestError("clone=in_context needs ref_text, the recording's words. Give it, or set clone=embedding.")
    in_context = bool(text) and request.clone != "embedding"
    if in_context and not isinstance(voice.source, Reference):
        raise RequestError("cloning in context needs a recording, and this voice is an embedding. Remove ref_text.")
    return speech.conditioner(Voice(voice.source, text or None), in_context=in_context)
