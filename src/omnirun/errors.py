"""The errors that callers see."""


class ConfigError(ValueError):
    """The config, the checkpoint or the machine cannot give a working engine."""


class RequestError(ValueError):
    """One request cannot run. Other requests are not affected."""


def gist(error: object) -> str:
    """The one line of a long message that says the most."""
    lines = str(error).strip().splitlines() or ["no message"]
    return next((line for mark in ("error:", "Error:") for line in lines if mark in line), lines[0])[:200]
