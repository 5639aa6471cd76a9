"""The settings of an open request, some of which its later pieces may change."""

import attrs

from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.unused_fields import refuse_pointless, refuse_unusable
from omnirun.errors import RequestError
from omnirun.request.request import PROMPT_FIELDS, TALKER_FIELDS, Request, given_fields, with_defaults
from omnirun.request.validation import validated

# Each of these is a set of fields, as the changes that clear them.
_FIXED = dict.fromkeys({"id", "priority", "export", "export_positions", "steer", "talker", *TALKER_FIELDS})
_FIXED_IN_A_TALKER = {name: None for name in _FIXED if name != "mtp"}
_PER_PIECE = dict.fromkeys((*PROMPT_FIELDS, "audio", "additional_information", "continue_final_message"))


class OpenSettings:
    """A setting stays in force until a later piece gives another value. Both methods raise RequestError."""

    @refusing()
    def __init__(self, processor: InputProcessor, request: Request) -> None:
        if processor.settings.prefill_only:
            raise RequestError("an open request needs an engine with connector.role=decode.")
        resolved = processor.resolve(request)
        self.prompter = processor.prompter_for(resolved)
        settings = attrs.evolve(resolved, **_PER_PIECE)
        if settings.prompt_logprobs is not None:
            raise RequestError("an open request has no one prompt to score. Remove prompt_logprobs, or use generate.")
        if processor.model.speech:
            if request.text_layout == "whole":
                raise RequestError("text that arrives in pieces needs text_layout=incremental. Leave the field unset.")
            if "text_layout" not in self.prompter.ignored_fields:
                settings = attrs.evolve(settings, text_layout="incremental")
        self.current = settings  # It has no input.
        self._processor = processor
        self._opened_with = {"priority": 0, **given_fields(settings), **given_fields(validated(request))}
        self._has_had_a_prompt = False

    @refusing()
    def apply(self, piece: Request) -> Request:
        """Check a user's piece. Returns it with the settings that are in force, which its own then become."""
        piece = validated(piece)
        refuse_unusable(piece, self._processor.unusable_fields)
        fixed = _FIXED_IN_A_TALKER if self._processor.model.speech else _FIXED
        if piece.text_file is not None:
            raise RequestError("an open request cannot take text_file. Feed its text, or use stream.")
        if self._has_had_a_prompt and piece.tools not in (None, self.current.tools or []):
            raise RequestError("tools cannot change after the first turn, whose prompt shows them. Set tool_choice.")
        for name, value in given_fields(piece).items():
            original = self._opened_with.get(name)
            if name in fixed and value is not original and value != original:
                raise RequestError(f"{name} cannot change in an update. Set it when opening the request.")
        fields = with_defaults(attrs.evolve(piece, **fixed), self.current)
        refuse_pointless(piece, fields, self._processor.model)
        self._has_had_a_prompt |= bool(piece.text or piece.messages or piece.token_ids) or piece.audio is not None
        self.current = attrs.evolve(fields, **_PER_PIECE)
        return fields
