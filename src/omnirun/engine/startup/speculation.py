"""Builds an engine's drafter, and the drafts of its MTP head."""

import pkgutil

import attrs

from omnirun.config.parts import PARTS
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.parts import (
    BatchDrafter,
    CodePredictorHead,
    Drafter,
    DrafterContext,
    Parts,
    RunnerContext,
    SpanDrafter,
)
from omnirun.runner.drafting.auto import copy_pays
from omnirun.runner.drafting.compiled import CompiledDrafter
from omnirun.runner.drafting.head import HeadDrafter
from omnirun.runner.drafting.policy import DraftPolicy
from omnirun.runner.forward import Forward

_HEAD_DRAFTS = 6


def drafter_context(config: EngineConfig, context: RunnerContext, parts: Parts, forward: Forward) -> DrafterContext:
    built = {name: part for name in PARTS if (part := getattr(parts, name)) is not None}
    return DrafterContext(
        **attrs.asdict(context, recurse=False),
        rows=parts.request_store.rows,
        capture=parts.capture,
        input_batch=parts.input_batch,
        forward=forward,
        model_config=config.model,
        decodes_alone=config.ranks.count == 1 and config.connector.role in (None, "decode"),
        has_stock_parts=all(type(part) is pkgutil.resolve_name(PARTS[name].target) for name, part in built.items()),
    )


def build_drafter(config: EngineConfig, context: DrafterContext) -> Drafter | SpanDrafter | None:
    """None if it would never draft. A drafter whose config says so is not even built, since it may load weights."""
    part = config.parts.get("drafter")
    if part is None or getattr(part.config, "max_tokens", None) == 0:
        return None
    drafter: Drafter | BatchDrafter | SpanDrafter = part.build(context)
    if not drafter.max_tokens:
        return None
    if context.model.speech:
        raise ConfigError("runner.drafter works only with text models. Set runner.drafter.max_tokens=0.")
    if isinstance(drafter, BatchDrafter) and not isinstance(drafter, SpanDrafter):
        return CompiledDrafter(drafter, context)
    return drafter


def build_head_drafter(config: EngineConfig, context: DrafterContext, parts: Parts) -> HeadDrafter | None:
    """It computes what the stock head does, so it cannot stand in for any other."""
    longest = config.speculation.head_drafts
    speech = context.model.speech
    weights = speech.mtp if speech and type(parts.mtp_head) is CodePredictorHead else None
    if weights and not HeadDrafter.fits(weights):
        weights = None
    if longest is None:
        longest = _HEAD_DRAFTS if weights and copy_pays(weights.decoder, context) else 0
    if not longest:
        return None
    if weights is None:
        raise ConfigError(
            "runner.speculation.head_drafts needs omnirun's own MTP head, on the CPU kernels' fused decoder, with a "
            "final norm and no bias in its output layers. Remove it."
        )
    policy = DraftPolicy(longest, context.device, adaptive=config.speculation.adaptive)
    head_config = config.parts["mtp_head"].config
    assert isinstance(head_config, CodePredictorHead.Config)
    return HeadDrafter(head_config, context, weights, policy)
