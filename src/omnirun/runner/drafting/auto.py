"""Decides where speculation is on by default: where it gains, leaves every bit as it is, and memory allows."""

from omnirun.config.parts import AutoDrafterConfig, DrafterConfig, SelfDrafterConfig
from omnirun.models.layers.backbone import Dimensions
from omnirun.models.layers.decoder import Decoder
from omnirun.runner.drafting.models import SelfDrafter
from omnirun.runner.drafting.ngram import NGramDrafter
from omnirun.runner.drafting.protocols import DrafterContext
from omnirun.system import resources

CACHED_WEIGHTS = 32_000_000  # a decoder with fewer is not bound by reading them


class AutoDrafter:
    """The default: a `SelfDrafter` where that pays, and otherwise none. With `max_tokens` it is an `NGramDrafter`."""

    Config = AutoDrafterConfig

    def __new__(cls, config: AutoDrafterConfig, context: DrafterContext) -> SelfDrafter | NGramDrafter:  # type: ignore[misc]
        model = context.model
        writes_text = model.head is not None and model.speech is None and model.encoder is None
        # A user's own part may expect one token a step, and their sampler draws what the copy cannot foresee.
        is_automatic = config.max_tokens is None and context.has_stock_parts
        if is_automatic and writes_text and copy_pays(model.backbone, context):
            return SelfDrafter(SelfDrafterConfig(), context)
        lookup = DrafterConfig(
            max_tokens=config.max_tokens or 0, min_match=config.min_match, max_match=config.max_match
        )
        return NGramDrafter(lookup, context)


def copy_pays(backbone: object, context: DrafterContext) -> bool:
    """Whether to draft with a 4-bit copy of this decoder.

    Our fused decoder gives a row the same bits in a span as alone. Random weights would flatter the acceptance.
    """
    if not (context.decodes_alone and isinstance(backbone, Decoder) and backbone.is_fused):
        return False
    config = context.model_config
    if config.quantize or config.weights == "random" or config.loader:
        return False
    has_memory = resources.memory_bytes() > 2 * resources.peak_bytes()
    return has_memory and _count_weights(backbone.spec) > CACHED_WEIGHTS


def _count_weights(spec: Dimensions) -> int:
    """Roughly, for the usual proportions of a layer."""
    return 12 * spec.num_hidden_layers * spec.hidden_size**2
