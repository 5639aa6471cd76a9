"""The plan for one step, as the runner receives it."""

import attrs

from omnirun.request.prepared import Feature, PreparedRequest


@attrs.frozen
class NewRequestData:
    """A request that holds no slot, sent whole: it is new, or it was preempted."""

    request: PreparedRequest
    block_ids: list[int]
    num_computed_tokens: int  # found in the prefix cache, or supplied by the connector or by the prompt's `kv`
    saved_state: int | None = None  # the entry that has the recurrent state at the end of its cached prefix
    num_cached_tokens: int = 0  # those of the computed tokens that were found in the prefix cache


@attrs.frozen
class CachedRequestData:
    """What changed for the requests that hold a slot. The lists are aligned."""

    keys: list[int] = attrs.Factory(list)
    new_block_ids: list[list[int]] = attrs.Factory(list)  # they follow the blocks that the request has
    num_computed_tokens: list[int] = attrs.Factory(list)  # before this step


@attrs.frozen
class SchedulerOutput:
    """The plan for one step. The runner applies its fields in this order."""

    finished_keys: list[int]
    preempted_keys: list[int] = attrs.Factory(list)
    evicted_features: list[bytes] = attrs.field(factory=list, repr=False)
    encoder_inputs: list[Feature] = attrs.Factory(list)
    updated_requests: list[PreparedRequest] = attrs.Factory(list)  # they keep their slots and their blocks
    new_requests: list[NewRequestData] = attrs.Factory(list)
    cached_requests: CachedRequestData = attrs.Factory(CachedRequestData)
    num_scheduled_tokens: dict[int, int] = attrs.Factory(dict)  # drafts included
    drafts: dict[int, list[int]] = attrs.field(factory=dict, repr=lambda drafts: f"<{len(drafts)} requests>")
    # Block id -> the entry in which the step saves the recurrent state at the end of that block.
    boundary_state_offloads: dict[int, int] = attrs.Factory(dict)
