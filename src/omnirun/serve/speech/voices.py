"""/v1/audio/voices."""

import asyncio
import time
from typing import Annotated, Any, Literal

import fastapi
import msgspec
import torch
from msgspec import Meta
from starlette.datastructures import UploadFile

from omnirun.api.inspection import refuse_own_voice
from omnirun.audio.recordings import Reference, read_reference
from omnirun.audio.voices import Voice, VoiceExistsError
from omnirun.errors import RequestError
from omnirun.models.api import VoiceConditioner
from omnirun.serve.errors import ApiError, parse
from omnirun.serve.service import Service
from omnirun.serve.speech.fields import check_length

router = fastapi.APIRouter(prefix="/v1/audio/voices")

_MAX_VOICES = 1000
_LISTED_NOTES = "speaker_description", "ref_text"


class VoiceForm(msgspec.Struct, kw_only=True):
    """The form of POST /v1/audio/voices."""

    name: str
    type: Literal["audio_sample"] = "audio_sample"  # OpenAI's SDK may send it
    audio_sample: Annotated[Any, Meta(extra_json_schema={"type": ["string", "null"], "format": "binary"})] = None
    speaker_embedding: str | None = None
    ref_text: str | None = None
    consent: str | None = None
    speaker_description: str | None = None
    overwrite: bool = False


@router.get("")
def list_voices(http: fastapi.Request) -> dict[str, Any]:
    service: Service = http.app.state.service
    names = service.engine.voices()
    saved = [name for name in names if name not in service.speech.voices]
    metadata = service.voice_folder.metadata()
    described = [{"name": name} | {key: metadata.get(name, {}).get(key) for key in _LISTED_NOTES} for name in saved]
    return {
        "voices": names,
        "saved_voices": described,
        "uploaded_voices": described,  # where vLLM-Omni's clients look for them
        "aliases": service.aliases.voices,
    }


@router.post("")
async def create_voice(http: fastapi.Request) -> dict[str, Any]:
    service: Service = http.app.state.service
    _require_cloning(service)
    await http.body()
    # The parser is a coroutine that loops in Python without a pause, so it gets a thread and an event loop of its own.
    fields = await asyncio.to_thread(lambda: asyncio.run(_read_form(http)))
    name = await asyncio.to_thread(_save, parse(fields, VoiceForm, strict=False), service)
    voice = {"id": name, "name": name, "object": "audio.voice", "created_at": int(time.time())}
    return {"success": True, "voice": voice, **voice}  # vLLM-Omni's shape, and OpenAI's


@router.delete("/{name}")
def delete_voice(http: fastapi.Request, name: str) -> dict[str, Any]:
    service: Service = http.app.state.service
    _require_cloning(service)
    try:
        service.engine.delete_voice(name)
    except RequestError as error:
        raise ApiError(404, str(error), "name") from None
    return {"success": True}


def _read_sample(content: bytes) -> Reference:
    try:
        return read_reference(content)
    except RequestError as error:
        raise ApiError(400, str(error).replace("ref_audio", "audio_sample"), "audio_sample") from None


async def _read_form(http: fastapi.Request) -> dict[str, Any]:
    async with http.form(max_files=1, max_fields=10) as form:
        return {name: await x.read() if isinstance(x, UploadFile) else x for name, x in form.items() if x != ""}


def _require_cloning(service: Service) -> VoiceConditioner:
    if not service.speech.conditioner:
        raise ApiError(400, "this server's checkpoint cannot clone voices. Serve a Base one, or CSM.")
    return service.speech.conditioner


def _save(form: VoiceForm, service: Service) -> str:
    folder = service.voice_folder
    notes = {"consent": form.consent, "speaker_description": form.speaker_description}
    for field, text in (*notes.items(), ("ref_text", form.ref_text)):
        check_length(field, len(text or ""), service)
    if len(folder.names()) >= _MAX_VOICES and not folder.find(form.name):
        raise ApiError(400, f"the server holds its limit of {_MAX_VOICES:,} voices. Delete one.")
    name = form.name.strip().lower()
    if service.aliases.voices.get(name, name).lower() != name:
        raise ApiError(400, f"{name!r} is an alias for another voice, which would hide yours. Choose another.", "name")
    try:
        refuse_own_voice(form.name, service.speech)
        if isinstance(form.audio_sample, bytes) and form.speaker_embedding is None:
            voice = Voice(_read_sample(form.audio_sample), form.ref_text)
        elif form.speaker_embedding is not None and form.audio_sample is None:
            embedding = torch.tensor(msgspec.json.decode(form.speaker_embedding, type=list[float]))
            voice = Voice(embedding, None)
            _require_cloning(service)(voice, in_context=False)  # refuses an embedding that is not this checkpoint's
        else:
            raise ApiError(400, "give either audio_sample, as a file, or speaker_embedding.", "audio_sample")
        return folder.save(form.name, voice, overwrite=form.overwrite, notes=notes).stem
    except msgspec.DecodeError:
        raise ApiError(400, "speaker_embedding must be a JSON list of numbers.", "speaker_embedding") from None
    except VoiceExistsError as error:
        raise ApiError(409, str(error), "name") from None
    except RequestError as error:
        raise ApiError(400, str(error)) from None
