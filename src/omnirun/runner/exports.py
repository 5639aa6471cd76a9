"""Gathers what requests export: the exporter's tensors, logits, and what was read at the listed layers' sites."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from omnirun.models.layers.steering import Offer
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.forward import Forward
from omnirun.runner.parts.built import Parts
from omnirun.runner.parts.protocols import RunnerContext, Span
from omnirun.runner.site_exports import SiteExports

Exported = dict[int, dict[str, Tensor]]  # by request key and name


class Exports:
    """Calls the HiddenExporter, and adds what no exporter has to know about."""

    def __init__(self, context: RunnerContext, parts: Parts, forward: Forward, offers: Mapping[int, Offer]) -> None:
        self.has_sites = any(offer != Offer() for offer in offers.values())
        self._context = context
        self._exporter = parts.hidden_exporter
        self._store = parts.request_store
        self._forward = forward
        self._sites = SiteExports(context, offers) if self.has_sites else None
        self._logits_keys: set[int] = set()  # the requests that export logits

    def admit(self, slot: int, request: PreparedRequest) -> None:
        if "logits" in request.export.layers:
            self._logits_keys.add(request.key)

    def collect(
        self, spans: dict[int, Span], states: Sequence[Tensor], readings: Tensor | None, tables: Tensor
    ) -> Exported:
        """As `HiddenExporter.collect`. `readings` are the step's, if it read the sites, and `tables` the blocks'."""
        if self._sites and readings is not None:
            states = self._sites.with_readings(states, readings)
            self._sites.collect(spans, states, self._forward.cache, tables)
        return self._with_logits(self._exporter.collect(spans, states, self._store.rows))

    def finish(self, keys: Iterable[int]) -> Exported:
        """The exports that could not be known until these requests ended."""
        exports = {key: self._exporter.finish(key) for key in keys}
        if self._sites:
            exports = {key: {**tensors, **self._sites.finish(key)} for key, tensors in exports.items()}
        return self._with_logits(exports)

    def release(self, key: int) -> None:
        self._exporter.finish(key)
        self._logits_keys.discard(key)
        if self._sites:
            self._sites.release(key)

    def _with_logits(self, exports: Exported) -> Exported:
        """Under the name "logits", an exporter gives final hidden states. Only those rows go through the head."""
        wanted = [exports[key] for key in self._logits_keys if "logits" in exports.get(key, ())]
        # Single rows share one reading of the head. Longer pieces go alone, so that their logits need no copy.
        singles = [tensors for tensors in wanted if len(tensors["logits"]) == 1]
        for tensors in wanted:
            if len(tensors["logits"]) != 1:
                tensors["logits"] = self._unembed(tensors["logits"])
        if singles:
            logits = self._unembed(torch.cat([tensors["logits"] for tensors in singles]))  # [requests, vocab]
            for tensors, row in zip(singles, logits.split(1), strict=True):
                tensors["logits"] = row.clone()  # A view would keep the other requests' rows alive.
        return exports

    def _unembed(self, hidden: Tensor) -> Tensor:
        return self._context.model.unembed(hidden.to(self._context.dtype)).to(hidden.dtype)
