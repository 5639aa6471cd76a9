"""Works out which hidden states a step reads, so that the backbone can leave out the rest."""

from omnirun.models.layers.backbone import Wanted
from omnirun.runner.parts.protocols import Batch
from omnirun.runner.transfer import upload


def wanted_by(batch: Batch, num_layers: int) -> Wanted:
    """What the sampler, the scoring of prompts and the default exporter read of this batch.

    The batch runs as deep as its deepest request needs. A shallower one may then attend to keys and values that were
    never written, which spoils only its own rows, in layers where nobody reads them.
    """
    states = set()
    rows: list[int] = []
    reads_sites = False
    for first_row, span in batch.rows():
        request = span.request
        states.add(min(request.depth, num_layers))
        states.update(layer for layer in request.export.hidden_states if layer != -1)
        num_unread = max(min(request.first_read, request.first_sample) - span.start, 0)
        reads_sites = reads_sites or bool(request.export.sites)
        rows += range(first_row + num_unread, first_row + span.length)
    slots = batch.placement.slots
    reads_few_rows = 2 * len(rows) < len(slots) and not reads_sites  # readings have all the rows
    return Wanted(tuple(sorted(states)), upload(rows, slots.device) if reads_few_rows else None)
