"""Writes a step's drafts to the request store's rows, from where the backbone reads them."""

from torch import Tensor

from omnirun.runner.drafting.protocols import SpanDrafter
from omnirun.runner.parts.protocols import Batch
from omnirun.runner.sections import Section
from omnirun.runner.transfer import write


def write_drafts(batch: Batch, drafter: SpanDrafter | None, rows: Tensor, vocab_size: int) -> Batch:
    """With a `drafter`, the spans' drafts only reserve positions. The batch that is returned has its guesses there."""
    spans = [span for span in batch.spans if span.drafts]
    if drafter:
        spans.sort(key=lambda span: -len(span.drafts))
        with Section("drafter"):
            guesses = [tokens.tolist() for tokens in drafter.draft(spans)]
        for index, span in enumerate(spans):
            own = [int(tokens[index]) % vocab_size for tokens in guesses[: len(span.drafts)]]
            spans[index] = span._replace(drafts=own)
        filled = {span.slot: span for span in spans}
        batch = batch._replace(spans=[filled.get(span.slot, span) for span in batch.spans])
    for span in spans:
        write(rows[span.slot, span.start + 1 : span.start + span.length, 0], span.drafts)
    return batch
