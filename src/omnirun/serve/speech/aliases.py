"""`server.voice_aliases`: other names for the server's voices."""

import logging
import re

from omnirun.api.engine import Engine
from omnirun.config.schema import ServerConfig
from omnirun.errors import ConfigError
from omnirun.models.api import Speech
from omnirun.narrator.text.script import VOICE_TAG
from omnirun.serve.errors import ApiError

logger = logging.getLogger(__name__)


class VoiceAliases:
    """Names ignore case. The constructor raises ConfigError for an alias that could never work."""

    def __init__(self, config: ServerConfig, engine: Engine, speech: Speech | None) -> None:
        self.voices = {alias.lower(): str(voice) for alias, voice in (config.voice_aliases or {}).items()}
        self._engine = engine
        self._speech = speech
        if self.voices and speech is None:
            raise ConfigError("server.voice_aliases needs a model that speaks. Remove it, or use ar_mtp or omni.")
        for alias in self.voices:
            if problem := self._problem(alias):
                if not (speech and speech.conditioner):
                    raise ConfigError(problem)
                logger.warning("%s Until it is saved, that alias is refused.", problem)

    def resolve(self, name: str) -> str | None:
        """The voice for which `name` is an alias, if it is one. Raises ApiError if there is no such voice now."""
        alias = name.lower()
        if alias not in self.voices:
            return None
        if problem := self._problem(alias):
            raise ApiError(400, problem, "voice")
        return self.voices[alias]

    def resolve_tags(self, text: str) -> str:
        """The text with the voice in place of the alias in each [voice:NAME]."""

        def resolved(tag: re.Match[str]) -> str:
            voice = self.resolve(tag[1].strip())
            return f"[voice:{voice}]" if voice else tag[0]

        return VOICE_TAG.sub(resolved, text)

    def _problem(self, alias: str) -> str | None:
        voice = self.voices[alias]
        known = self._engine.voices()
        if voice.lower() in map(str.lower, known) or (self._speech and self._speech.is_own_voice(voice)):
            return None
        choices = ", ".join(known) or "(none)"
        return f"server.voice_aliases maps {alias!r} to the unknown voice {voice!r}. The voices are: {choices}."
