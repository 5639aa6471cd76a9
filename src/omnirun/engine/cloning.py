"""Which voice a request to a Base checkpoint asks for."""

import attrs

from omnirun.errors import RequestError
from omnirun.models.qwen3_tts.cloner import Cloner
from omnirun.request.reference import read_reference
from omnirun.request.request import Request
from omnirun.request.voices import Voice, VoiceFolder


def conditioned(request: Request, cloner: Cloner, voices: VoiceFolder) -> Request:
    """With Conditioning as its `ref_audio`. A file that changes afterwards cannot change the request's voice."""
    if request.voice is not None and request.ref_audio is not None:
        raise RequestError("voice and ref_audio each give a voice. Keep one.")
    if request.voice is not None:
        voice = voices.load(request.voice)
    elif request.ref_audio is not None:
        voice = Voice(read_reference(request.ref_audio), None)
    elif request.ref_text is not None:
        raise RequestError("ref_text is what a recording says. Give the recording as ref_audio.")
    else:
        return request
    text = (request.ref_text or voice.text or "").strip()
    if request.clone == "in_context" and not text:
        raise RequestError("clone=in_context needs ref_text, the recording's words. Give it, or set clone=embedding.")
    conditioning = cloner(voice.reference, in_context=bool(text) and request.clone != "embedding")
    return attrs.evolve(request, voice=None, ref_audio=conditioning, ref_text=text)
