"""The errors that callers see."""


class ConfigError(ValueError):
    """The config, the checkpoint or the machine cannot give a working engine."""


class RequestError(ValueError):
    """One request cannot run. Other requests are not affected."""
