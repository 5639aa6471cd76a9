"""Finds what a request asks for and will not get."""

import logging
from collections.abc import Iterable

from omnirun.models.api import Model, Prompter
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request

logger = logging.getLogger(__name__)

_NO_VOICE = "without ref_audio or a saved voice, this model speaks in a voice of its choosing"
_TEMPLATE_APPLIED = (
    "the chat template was applied to the text, so the exported positions include the template's tokens, and the last "
    "one is the template's. Set raw=true to export the text alone, or raw=false to keep the template."
)


def setting_warnings(model: Model, request: Request, prompter: Prompter, prepared: PreparedRequest) -> list[str]:
    """The warnings that follow from the request's settings, and not from its text."""
    speech = model.speech
    warnings = []
    if speech and speech.conditioner and request.text and prompter is model.prompter and not prepared.prompt.has_voice:
        warnings.append(_NO_VOICE)
    reads_only = request.max_tokens == 0 and prepared.export.by_position
    if reads_only and prepared.prompt.is_chat and request.text is not None and request.raw is None:
        warnings.append(_TEMPLATE_APPLIED)
    return warnings


class WarningLog:
    """Every result has its own warnings, but an engine logs one about settings only once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def once(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._logged:
                self._logged.add(warning)
                logger.warning(warning)

    def request(self, prepared: PreparedRequest) -> None:
        self.once(prepared.warnings)
        if prepared.prompt.warning:
            logger.warning(prepared.prompt.warning)
