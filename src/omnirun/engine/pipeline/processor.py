"""Shares a request's fields out between the two stages."""

import attrs

from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.errors import ConfigError, RequestError
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import TALKER_FIELDS, Request, given_fields, with_defaults

RELAYED = "relayed"  # the export that goes to the talker
TALKER_EXPORTS = "codes", "waveform"


class ThinkerInputProcessor(InputProcessor):
    def __init__(self, own: InputProcessor, talker: InputProcessor) -> None:
        super().__init__(own.model, own.defaults, own.cache_positions, own.voices)
        self.speaker, model, speech = talker, own.model, talker.model.speech
        self.link = speech.link if speech and model.has_talker else None  # without one, the talker is given text
        if self.link and (self.link.width, self.link.vocab_size) != (
            model.backbone.spec.hidden_size,
            model.head.outputs,
        ):
            raise ConfigError("this talker was trained with another thinker. Give both stages the same model.path.")
        if not (self.link or model.vocabulary):
            raise ConfigError("the thinker has no tokenizer files, so it has no text to speak. Add them.")

    @refusing()
    def prepare_merged(self, asked: Request, request_id: str, *, quiet: bool = False) -> PreparedRequest:
        prepared = super().prepare_merged(asked, request_id, quiet=quiet)
        shared = {name: x for name, x in given_fields(asked).items() if name in (*TALKER_FIELDS, "seed", "priority")}
        talker = with_defaults(Request(**asked.talker or {}), Request(**shared))
        if talker.max_tokens == 0:
            return prepared
        if talker.logprobs is not None:
            raise RequestError("a result has only the thinker's logprobs. Remove the talker's.")
        if self.link and talker.split and not quiet:
            self._warn_once("this model ignores the request field 'split'")
        exports = [*(talker.export or ()), *(name for name in asked.export or () if name in TALKER_EXPORTS)]
        talker = self.speaker.merge(attrs.evolve(talker, export=exports))
        StreamingInput(self.speaker, talker, request_id)  # it checks them now
        return attrs.evolve(prepared, talker=talker)

    def build(self, request: Request, prompt: Prompt, key: int, request_id: str) -> PreparedRequest:
        own = [name for name in request.export or () if name not in TALKER_EXPORTS]
        prepared = super().build(attrs.evolve(request, export=own), prompt, key, request_id)
        if not (self.link and prompt.features):
            return prepared
        export = prepared.export if own else attrs.evolve(prepared.export, positions="prompt")
        if export.positions not in ("all", "prompt"):
            raise RequestError("the talker reads the thinker's states for audio. Use export_positions all or prompt.")
        return attrs.evolve(prepared, export=attrs.evolve(export, layers={**export.layers, RELAYED: self.link.layer}))

    def warn(self, asked: Request, prepared: PreparedRequest) -> None:
        super().warn(attrs.evolve(asked, talker=None, **dict.fromkeys(TALKER_FIELDS)), prepared)
