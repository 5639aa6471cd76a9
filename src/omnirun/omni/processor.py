"""Shares a request's fields out between the two stages."""

import attrs

from omnirun.engine.inputs.open_settings import OpenSettings
from omnirun.engine.inputs.processor import InputProcessor, default_limit, refusing
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.inputs.unused_fields import refuse_unusable
from omnirun.errors import ConfigError, RequestError
from omnirun.models.api import Prompter
from omnirun.narrator.speaker import Speaker, must_stay_whole
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import TALKER_FIELDS, Request, given_fields, with_defaults
from omnirun.request.validation import validated

RELAYED = "relayed"  # the name of the thinker's export that goes to the talker
TALKER_EXPORTS = "codes", "latents", "waveform"


@attrs.frozen(kw_only=True, eq=False)
class SpokenRequest(PreparedRequest):
    """A thinker's request whose answer is to be spoken."""

    speaker: Speaker = attrs.field(repr=False)
    talker_template: PreparedRequest  # It was prepared to check the talker's settings, and is never submitted.


def talker_share(request: Request) -> Request:
    """The talker's fields of a validated request: those under `talker`, and then the top-level ones that reach it."""
    shared = {name: x for name, x in given_fields(request).items() if name in (*TALKER_FIELDS, "seed", "priority")}
    return with_defaults(Request(**request.talker or {}), Request(**shared))


def talker_defaults(defaults: Request) -> Request:
    """The talker's share of the pipeline's `request.*` defaults, which also serves texts that it speaks alone."""
    share = talker_share(validated(defaults))
    # A limit of 0 only leaves the thinker's answers unspoken.
    return attrs.evolve(share, max_tokens=None) if share.max_tokens == 0 else share


class ThinkerInputProcessor(InputProcessor):
    """Prepares requests for the thinker, and checks the talker's settings at the same time."""

    def __init__(self, thinker: InputProcessor, talker: InputProcessor) -> None:
        super().__init__(thinker.model, thinker.settings)
        self._talker = talker
        model = thinker.model
        speech = talker.model.speech
        if model.speech:
            raise ConfigError("a thinker writes text, and this one's model speaks. Give it as stages.talker.model.")
        self.link = speech.link if speech and model.has_talker else None  # without one, the talker is given text
        if self.link and (
            self.link.width != model.backbone.spec.hidden_size or self.link.vocab_size != model.vocab_size
        ):
            raise ConfigError("this talker was trained with another thinker. Give both stages the same model.path.")
        if not (self.link or model.vocabulary):
            raise ConfigError("the thinker has no tokenizer files, so it has no text to speak. Add them.")
        self.unusable_fields -= {*TALKER_FIELDS, "talker"}  # the talker checks them
        # A linked talker reads tokens, not text. Any other is given the answer without its Markdown.
        self.unspoken_fields = ("markup", "lexicon", "split", "paragraph_pause_s") if self.link else ("markup",)

    @property
    def speech_processor(self) -> InputProcessor:
        return self._talker

    @refusing()
    def prepare(
        self, resolved: Request, request_id: str, prompter: Prompter | None = None, *, quiet: bool = False
    ) -> PreparedRequest:
        prepared = super().prepare(resolved, request_id, prompter, quiet=quiet)
        fields = talker_share(resolved)
        if fields.max_tokens == 0:  # the answer is not to be spoken
            return prepared
        if fields.logprobs is not None or fields.prompt_logprobs is not None:
            raise RequestError("a result has only the thinker's logprobs. Remove the talker's.")
        self._refuse_unspoken(fields)
        exports = [*(fields.export or ()), *(name for name in resolved.export or () if name in TALKER_EXPORTS)]
        settings = OpenSettings(self._talker, attrs.evolve(fields, export=exports, markup="plain"))
        template = StreamingInput(self._talker, settings.current, settings.prompter, request_id).placeholder
        talker = settings.current
        if must_stay_whole(self._talker, talker, settings.prompter):
            talker = attrs.evolve(talker, split="none")
        speaker = Speaker(self._talker, talker, settings.prompter, keeps_voice=True)
        # A talker refuses a segment that outgrows it, so an answer that cannot be cut keeps the usual limit.
        if (self.link or talker.split == "none") and self.with_model_defaults(resolved).max_tokens is None:
            limit = default_limit(attrs.evolve(prepared.prompt, may_fill_room=False), prepared.sampling)
            prepared = attrs.evolve(prepared, max_tokens=min(prepared.max_tokens, limit))
        return SpokenRequest(**attrs.asdict(prepared, recurse=False), speaker=speaker, talker_template=template)

    def build(self, request: Request, prompt: Prompt, key: int, request_id: str) -> PreparedRequest:
        """Where the thinker hears audio, it also exports the hidden states that its talker reads."""
        own_exports = [name for name in request.export or () if name not in TALKER_EXPORTS]
        prepared = super().build(attrs.evolve(request, export=own_exports), prompt, key, request_id)
        if not (self.link and prompt.features):
            return prepared
        export = prepared.export if own_exports else attrs.evolve(prepared.export, positions="prompt")
        if export.positions not in ("all", "prompt"):
            raise RequestError("the talker reads the thinker's states for audio. Use export_positions all or prompt.")
        return attrs.evolve(prepared, export=attrs.evolve(export, layers={**export.layers, RELAYED: self.link.layer}))

    def _refuse_unspoken(self, talker: Request) -> None:
        """Refuses the talker's fields that mean nothing in a spoken answer."""
        if self.link:
            refuse_unusable(talker, self.unspoken_fields)
        elif talker.markup not in (None, "markdown"):
            raise RequestError("an answer is always spoken without its Markdown, and has no tags. Remove markup.")
