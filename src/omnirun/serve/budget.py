"""Refuses an HTTP request whose response could be too large, before any of it runs."""

from omnirun.engine.inputs.exports import pattern_bytes
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.request.prepared import PreparedRequest
from omnirun.serve.errors import ApiError

SMALL_CALL = 16  # choices. The limits on each of them bound such a call, and a larger one is a batch
_FEW_LAYERS = 4
_MAX_LOGPROBS = 4_000_000
_FLOAT_BYTES = 4


class ResponseBudget:
    """Adds up what the requests of one call could return. `add` raises ApiError once that passes a limit."""

    def __init__(self, processor: InputProcessor, max_export_mb: int, num_requests: int) -> None:
        self._model = processor.model
        self._offers = processor.settings.offers
        self._max_export_mb = max_export_mb
        self._is_batch = num_requests > SMALL_CALL
        self._export_bytes = 0
        self._logprobs = 0

    def add(self, request: PreparedRequest) -> None:
        self._add_exports(request)
        sampling = request.sampling
        if sampling.logprobs is not None:
            self._logprobs += (sampling.logprobs + 1) * request.max_tokens
        if sampling.prompt_logprobs is not None:
            self._logprobs += (sampling.prompt_logprobs + 1) * request.prompt.length
        if self._logprobs > _MAX_LOGPROBS and (self._is_batch or sampling.prompt_logprobs is not None):
            message = f"the response could hold over {_MAX_LOGPROBS:,} logprobs. Ask for fewer, or send fewer prompts."
            raise ApiError(400, message, "logprobs")

    def _add_exports(self, request: PreparedRequest) -> None:
        export = request.export
        names = [name for name in export.names if name in export.layers]
        if not self._is_batch and len(names) <= _FEW_LAYERS and "logits" not in names and not export.patterns:
            return
        width = self._model.backbone.spec.hidden_size
        row_size = sum(self._model.vocab_size if name == "logits" else width for name in names)
        length = request.prompt.length
        fed = request.max_positions
        rows = {"all": fed, "prompt": length, "output": fed - length}.get(export.positions, 1)
        self._export_bytes += rows * row_size * _FLOAT_BYTES
        self._export_bytes += pattern_bytes(export, self._offers, length, request.max_tokens)
        if self._export_bytes > self._max_export_mb << 20:
            raise ApiError(
                400,
                f"the exports could pass the limit of {self._max_export_mb:,} MB (server.max_export_mb). "
                "Lower max_tokens, choose export_positions, or export less.",
                "export",
            )
