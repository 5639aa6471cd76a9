"""Which voice a request to a Base checkpoint asks for."""

import attrs

from omnirun.errors import RequestError
from omnirun.models.families.qwen3_speech.tts.cloner import Cloner, Conditioning
from omnirun.request.payload import to_tensor
from omnirun.request.reference import Reference, read_reference
from omnirun.request.request import VOICE_FIELDS, Request, given_fields
from omnirun.request.voices import Voice, VoiceFolder


def conditioned(request: Request, cloner: Cloner, voices: VoiceFolder) -> Request:
    """With Conditioning as its `ref_audio`. A file that changes afterwards cannot change the request's voice."""
    if isinstance(request.ref_audio, Conditioning):
        return request
    if len(given := [name for name in given_fields(request) if name in VOICE_FIELDS]) > 1:
        raise RequestError(f"{' and '.join(given)} each give a voice. Keep one.")
    if request.voice is not None:
        voice = voices.load(request.voice)
    elif request.ref_audio is not None:
        voice = Voice(read_reference(request.ref_audio), None)
    elif request.speaker_embedding is not None:
        voice = Voice(to_tensor("speaker_embedding", request.speaker_embedding), None)
    elif request.ref_text is not None:
        raise RequestError("ref_text is what a recording says. Give the recording as ref_audio.")
    else:
        return request
    text = (request.ref_text or voice.text or "").strip()
    if request.clone == "in_context" and not text:
        raise RequestError("clone=in_context needs ref_text, the recording's words. Give it, or set clone=embedding.")
    in_context = bool(text) and request.clone != "embedding"
    if isinstance(voice.source, Reference):
        conditioning = cloner(voice.source, in_context=in_context)
    elif in_context:
        raise RequestError("cloning in context needs a recording, and this voice is an embedding. Remove ref_text.")
    else:
        conditioning = Conditioning(cloner.speaker_row(voice.source), None)
    return attrs.evolve(request, voice=None, ref_audio=conditioning, ref_text=text, speaker_embedding=None)
