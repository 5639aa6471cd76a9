"""What a model of your own is built from. docs/contributing.md has an example.

The names here are public. The modules below this package are not.
"""

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import Voice
from omnirun.errors import ConfigError, RequestError
from omnirun.kernels import AttentionShape
from omnirun.kernels.draw import normal_noise
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.norm import rms_norm
from omnirun.models.api import (
    CodecBatch,
    CodecState,
    FlatLayout,
    Flow,
    FrameLayout,
    LatentLayout,
    Model,
    MTPWeights,
    Prompter,
    PromptFeed,
    Speech,
    StreamingCodec,
    TokenRule,
    VoiceConditioner,
)
from omnirun.models.layers.backbone import AttentionMetadata, Backbone, Dimensions, LayerCache, Wanted
from omnirun.models.layers.decoder import Decoder, load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderLayer, DecoderSpec, LayerContext
from omnirun.models.layers.paged_attention import PagedAttention
from omnirun.models.layers.steering import Steering
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.weights import Weights
from omnirun.models.registry import Loader
from omnirun.models.text.speech_text import PlainTokenizer, WholeTextFeed
from omnirun.request.prepared import ABSENT, Prompt
from omnirun.request.request import Request

__all__ = [
    "ABSENT",
    "AttentionMetadata",
    "AttentionShape",
    "Backbone",
    "Backend",
    "Checkpoint",
    "CodecBatch",
    "CodecState",
    "ConfigError",
    "Decoder",
    "DecoderFeatures",
    "DecoderLayer",
    "DecoderSpec",
    "Dimensions",
    "FlatLayout",
    "Flow",
    "FrameLayout",
    "LatentLayout",
    "LayerCache",
    "LayerContext",
    "Linear",
    "LoadContext",
    "Loader",
    "MTPWeights",
    "Model",
    "PagedAttention",
    "PlainTokenizer",
    "Prompt",
    "PromptFeed",
    "Prompter",
    "Reader",
    "Reference",
    "Request",
    "RequestError",
    "Speech",
    "Steering",
    "StreamingCodec",
    "TokenRule",
    "Voice",
    "VoiceConditioner",
    "Wanted",
    "Weights",
    "WholeTextFeed",
    "linear",
    "load_backbone",
    "normal_noise",
    "rms_norm",
]
