"""Decides whether a text is spoken in one go or in segments, and checks the voices of one that has segments."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs

from omnirun.engine.inputs.resolved import LongText, ResolvedRequest, Speaker
from omnirun.engine.inputs.warnings import VOICE_MAY_DRIFT
from omnirun.errors import RequestError, SilentTextError
from omnirun.narrator.text.markdown import SCENE_BREAK, without_markdown
from omnirun.narrator.text.paragraphs import paragraphs
from omnirun.narrator.text.script import Line, has_tags, script
from omnirun.narrator.text.segments import LONGEST_SEGMENT, LONGEST_UNSPLIT, refuse_silent, spoken_length
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.system.text_file import MAX_CHARACTERS, is_markdown

if TYPE_CHECKING:
    from omnirun.engine.inputs.processor import InputProcessor


def read_script(
    request: Request, path: str | None, *, one_sequence: bool, rules: int, max_letters: int | None
) -> tuple[str, list[Line]]:
    """Returns the text to speak in one go, and the lines that take its place if it has any.

    `path` is that of the file that held the text. With `one_sequence`, its length is no reason to cut it.
    `max_letters` is the model's.
    """
    text = request.text or ""
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"text has more than {MAX_CHARACTERS:,} characters. Split it into several requests.")
    markup = request.markup
    if markup is None and path and is_markdown(path) and rules > 1:
        markup = "markdown"
    if markup == "markdown" and text.strip():
        text = without_markdown(text)
        refuse_silent(text)

    is_tagged = has_tags(request)
    longest_unsplit = max_letters if max_letters and rules > 2 else LONGEST_UNSPLIT
    cuts = request.split == "sentence"
    if request.split in (None, "auto") and not one_sequence:
        cuts = bool(path) or is_tagged or spoken_length(text) > longest_unsplit
    pauses = request.paragraph_pause_s and request.max_tokens != 0  # a text that is only read has no audio to pause
    lines = []
    if cuts or is_tagged or pauses:
        longest = min(longest_unsplit, LONGEST_SEGMENT)
        lines = script(attrs.evolve(request, text=text), cuts=cuts, rules=rules, longest=longest)
    if len(lines) == 1 and not (cuts or is_tagged):  # it has no place for the pause
        lines = []
    if is_tagged and not lines:
        raise SilentTextError("the text has only tags, so it would be all silence. Give something to say.")
    if markup == "markdown":  # a talker would try to read a scene break's mark
        text = text.replace(SCENE_BREAK, "")
    if (path or markup == "markdown") and not lines:
        text = "\n".join(paragraphs(text))
    return text, lines


def long_text(processor: "InputProcessor", request: ResolvedRequest, lines: list[Line], request_id: str) -> LongText:
    """Finds every voice and checks the settings now, so that a mistake in the last line costs no work."""
    speech = processor.model.speech
    assert speech, "only a talker has long texts"
    texts: dict[str | None, list[str]] = {}
    for line in lines:
        if line.text:
            texts.setdefault(line.voice, []).append(line.text)

    speakers = {}
    warnings: list[str] = []
    audio = None
    silence = None
    for voice, own_texts in texts.items():
        voiced = request if voice is None else _with_voice(processor, request, voice)
        try:
            first = _first_audible(processor, voiced, own_texts, request_id)
        except SilentTextError as error:
            silence = error
            speakers[voice] = Speaker(voiced, keeps_voice=False)
            continue
        may_drift = len(own_texts) > 1 and not first.prompt.has_voice
        speakers[voice] = Speaker(voiced, keeps_voice=may_drift and speech.keep_voice is not None)
        audio = first.audio
        warnings += first.warnings
        if may_drift and not speech.keep_voice:
            warnings.append(VOICE_MAY_DRIFT)
    if audio is None:
        assert silence
        raise silence
    return LongText(request_id, request, lines, speakers, audio, tuple(dict.fromkeys(warnings)))


def foreseen_warnings(processor: "InputProcessor", text: LongText) -> list[str]:
    """What is known before any of it is spoken: the warnings about its settings, and the text that will be skipped."""
    warnings = list(text.warnings)
    for number, line in enumerate(text.segments, start=1):
        if not line.text:
            continue
        request = text.speakers[line.voice].request.with_fields(text=line.text)
        try:
            warning = processor.prepare(request, text.id, quiet=True).prompt.warning
        except SilentTextError as error:
            warning = str(error)
        if warning:
            warnings.append(f"in segment {number} of {len(text.segments)}, {warning}")
    return warnings


def _with_voice(processor: "InputProcessor", request: ResolvedRequest, voice: str) -> ResolvedRequest:
    fields = attrs.evolve(request.fields, voice=voice, ref_audio=None, ref_text=None, speaker_embedding=None)
    return processor.resolve(fields)


def _first_audible(
    processor: "InputProcessor", request: ResolvedRequest, texts: Iterable[str], request_id: str
) -> PreparedRequest:
    """Prepares the first of the texts that the voice can say. Raises SilentTextError if there is none."""
    *earlier, last = texts
    for text in earlier:
        with contextlib.suppress(SilentTextError):
            return processor.prepare(request.with_fields(text=text), request_id, quiet=True)
    return processor.prepare(request.with_fields(text=last), request_id, quiet=True)
