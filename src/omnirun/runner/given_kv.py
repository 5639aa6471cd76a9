"""Puts the keys and values that a prompt brings along, such as a shipped voice's, into the KV cache."""

from omnirun.models.layers.backbone import Cache
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import upload
from omnirun.scheduler.output import NewRequestData


def write_given_kv(new: NewRequestData, context: RunnerContext, cache: Cache) -> None:
    """Write those positions of the prompt's `kv` that the prefix cache did not have."""
    prompt = new.request.prompt
    missing = range(new.num_cached_tokens, prompt.num_kv_rows)
    if prompt.kv is None or not missing:
        return
    block_size = context.block_size
    blocks = upload([new.block_ids[position // block_size] for position in missing], context.device)
    offsets = upload([position % block_size for position in missing], context.device)
    given = upload(prompt.kv[:, missing.start :], context.device, context.dtype)
    for view, values in zip(context.model.backbone.cache_views(cache), given, strict=True):
        view[blocks, :, offsets] = values
