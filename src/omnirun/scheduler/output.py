"""The plan for one step, as the runner receives it."""

import attrs

from omnirun.request.prepared import PreparedRequest


@attrs.frozen
class NewRequestData:
    """A request that the runner has not seen, sent whole."""

    request: PreparedRequest
    block_ids: list[int]


@attrs.frozen
class CachedRequestData:
    """What changed for the requests that the runner knows. The lists are aligned."""

    keys: list[int] = attrs.Factory(list)
    new_block_ids: list[list[int]] = attrs.Factory(list)  # to append
    num_computed_tokens: list[int] = attrs.Factory(list)  # before this step


@attrs.frozen
class SchedulerOutput:
    finished_keys: list[int]  # released before the new requests are admitted
    new_requests: list[NewRequestData] = attrs.Factory(list)
    cached_requests: CachedRequestData = attrs.Factory(CachedRequestData)
    num_scheduled_tokens: dict[int, int] = attrs.Factory(dict)
