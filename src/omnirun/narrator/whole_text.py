"""Prepares a finished text for the narrator: cuts it into lines, and checks the voice of each."""

import contextlib
from collections.abc import Sequence

import attrs

from omnirun.engine.handle import Caller
from omnirun.engine.inputs.exports import export_params
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.errors import RequestError, SilentTextError
from omnirun.models.api import Prompter
from omnirun.narrator.lines import LineNarrator
from omnirun.narrator.rewriting import prepare_respelled
from omnirun.narrator.speaker import VOICE_MAY_DRIFT, Speaker, must_stay_whole
from omnirun.narrator.takes import TakeStore
from omnirun.narrator.text.markdown import SCENE_BREAK, without_markdown
from omnirun.narrator.text.paragraphs import paragraphs
from omnirun.narrator.text.script import Line, has_tags, script
from omnirun.narrator.text.segments import LONGEST_SEGMENT, cuts_every_sentence
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.spoken_text import refuse_silent, spoken_length
from omnirun.system.text_file import MAX_CHARACTERS, is_markdown, spoken_text

_LONGEST_IN_AN_INVENTED_VOICE = 4096  # This is the longest text that OpenAI's speech route takes.
_CANNOT_KEEP_VOICE = (
    f"this text has over {_LONGEST_IN_AN_INVENTED_VOICE:,} characters, so it must be cut, and this model would invent "
    "another voice after each cut. Clone a sample of it with a Base checkpoint, or set split=auto to accept that."
)


@attrs.frozen
class LongText:
    """A text that is to be spoken as one request for each of its lines."""

    processor: InputProcessor
    lines: Sequence[Line]
    speakers: dict[str | None, Speaker]  # by the lines' voices
    template: PreparedRequest  # One of its lines, which was prepared to check the settings.
    warnings: list[str]  # about the settings
    takes: TakeStore | None

    def start(self, caller: Caller) -> LineNarrator:
        narrator = LineNarrator(caller, self.processor, self.speakers, self.template, self.takes)
        narrator.start(self.lines, self.warnings)
        return narrator

    def foreseen_warnings(self) -> list[str]:
        """What is known before any of it is spoken: the warnings about its settings, and what will be skipped."""
        warnings = list(self.warnings)
        for number, line in enumerate(self.lines, start=1):
            if not line.text:
                continue
            try:
                warning = _prepare_line(self.processor, self.speakers[line.voice], line.text, "").prompt.warning
            except SilentTextError as error:
                warning = str(error)
            if warning:
                warnings.append(f"in segment {number} of {len(self.lines)}, {warning}")
        return warnings


def prepare_text(
    processor: InputProcessor,
    request: Request,
    request_id: str,
    path: str | None,
    takes: TakeStore | None,
    *,
    quiet: bool,
) -> PreparedRequest | LongText:
    """Cut a text into lines. One that turns out to need no cut becomes an ordinary request. Raises RequestError.

    The `request` has the engine's defaults, and `path` is that of the file that held its text.
    """
    prompter = processor.prompter_for(request)
    lines = takes.lines if takes else None
    if not lines:
        if takes and takes.has_takes and request.split is None:  # A text that has been cut stays so, and keeps them.
            request = attrs.evolve(request, split="auto")
        text, lines = _read_script(processor, request, prompter, path)
        if not lines:
            return prepare_respelled(processor, attrs.evolve(request, text=text), request_id, prompter, quiet=quiet)
    long_text = _with_speakers(processor, attrs.evolve(request, text=None), prompter, request_id, lines, takes)
    if not quiet:
        processor.log.once(long_text.warnings)
    return long_text


def _read_script(
    processor: InputProcessor, request: Request, prompter: Prompter, path: str | None
) -> tuple[str, list[Line]]:
    """Returns the text without its markup, and its lines. A text that is to be spoken in one go has no lines."""
    speech = processor.model.speech
    assert speech, "only a talker narrates"
    text = request.text or ""
    markup = request.markup
    if path:
        text = spoken_text(path, text)
        if markup is None and is_markdown(path):
            markup = "markdown"
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"text has more than {MAX_CHARACTERS:,} characters. Split it into several requests.")
    if markup == "markdown" and text.strip():
        text = without_markdown(text)
        refuse_silent(text)
    request = attrs.evolve(request, text=text)

    # Someone who reads a text's hidden states wants those of one sequence.
    exports = export_params(request, processor.model, processor.settings.extra_exports, processor.settings.offers)
    wants_one_sequence = request.split == "none" or request.max_tokens == 0 or exports.by_position
    is_tagged = has_tags(request)
    is_long = bool(path) or is_tagged or not speech.reads_in_one_go(text)
    if is_long and not wants_one_sequence and must_stay_whole(processor, request, prompter):
        if spoken_length(text) > _LONGEST_IN_AN_INVENTED_VOICE:
            raise RequestError(_CANNOT_KEEP_VOICE)
        wants_one_sequence = True
    cuts = cuts_every_sentence(request) or (is_long and not wants_one_sequence)
    pauses = request.paragraph_pause_s and request.max_tokens != 0  # A text that is only read has no audio to pause.
    lines = []
    if cuts or is_tagged or pauses:
        longest = min(speech.max_letters or LONGEST_SEGMENT, LONGEST_SEGMENT)
        fits = speech.reads_in_one_go if speech.max_text_tokens else None
        lines = script(request, cuts=cuts, longest=longest, fits=fits)
    if len(lines) == 1 and not (cuts or is_tagged):  # It has no place for the pause.
        lines = []
    if len(lines) > 1 and exports.patterns:
        raise RequestError("attention patterns are those of one sequence, and this text has several. Set split=none.")
    if is_tagged and not lines:
        raise SilentTextError("the text has only tags, so it would be all silence. Give something to say.")
    if markup == "markdown":  # A talker would try to read a scene break's mark.
        text = text.replace(SCENE_BREAK, "")
    if (path or markup == "markdown") and not lines:
        text = "\n".join(paragraphs(text))
    return text, lines


def _with_speakers(
    processor: InputProcessor,
    request: Request,
    prompter: Prompter,
    request_id: str,
    lines: Sequence[Line],
    takes: TakeStore | None,
) -> LongText:
    """Finds every voice and checks the settings now, so that a mistake in the last line costs no work."""
    texts: dict[str | None, list[str]] = {}
    for line in lines:
        if line.text:
            texts.setdefault(line.voice, []).append(line.text)

    speakers: dict[str | None, Speaker] = {None: Speaker(processor, request, prompter, keeps_voice=False)}
    warnings: list[str] = []
    template = None
    silent_error = None
    for voice, own_texts in texts.items():
        if voice is not None:
            voiced = attrs.evolve(request, voice=voice, ref_audio=None, ref_text=None, speaker_embedding=None)
            settings = processor.resolve(voiced)
            speakers[voice] = Speaker(processor, settings, processor.prompter_for(settings), keeps_voice=False)
        speaker = speakers[voice]
        try:
            template = _first_audible(processor, speaker, own_texts, request_id)
        except SilentTextError as error:
            silent_error = error
            continue
        warnings += template.warnings
        if len(own_texts) > 1 and not template.prompt.has_voice:
            speakers[voice] = Speaker(processor, speaker.settings, speaker.prompter, keeps_voice=True)
            if speakers[voice].is_settled:  # This talker cannot keep one.
                warnings.append(VOICE_MAY_DRIFT)
    if template is None:
        assert silent_error
        raise silent_error
    return LongText(processor, lines, speakers, template, list(dict.fromkeys(warnings)), takes)


def _first_audible(processor: InputProcessor, speaker: Speaker, texts: list[str], request_id: str) -> PreparedRequest:
    """Prepares the first of the texts that the voice can say. Raises SilentTextError if there is none."""
    for text in texts[:-1]:
        with contextlib.suppress(SilentTextError):
            return _prepare_line(processor, speaker, text, request_id)
    return _prepare_line(processor, speaker, texts[-1], request_id)


def _prepare_line(processor: InputProcessor, speaker: Speaker, text: str, request_id: str) -> PreparedRequest:
    request = attrs.evolve(speaker.settings, text=text)
    return prepare_respelled(processor, request, request_id, speaker.prompter, quiet=True)
