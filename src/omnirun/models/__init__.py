"""What a model of your own is built from. docs/adding-a-model.md has an example.

The names here are public. The modules below this package are not.
"""

from omnirun.errors import ConfigError, RequestError
from omnirun.kernels.draw import normal_noise
from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import (
    CodecBatch,
    CodecState,
    FlatLayout,
    FrameLayout,
    Model,
    MTPWeights,
    Prompter,
    PromptFeed,
    Speech,
    StreamingCodec,
    TokenRule,
    VoiceConditioner,
)
from omnirun.models.layers.decoder import Decoder, DecoderFeatures, DecoderSpec, load_backbone
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.weights import Reader, Weights
from omnirun.models.registry import Loader
from omnirun.models.text.speech_text import PlainTokenizer, WholeTextFeed
from omnirun.request.prepared import ABSENT, Prompt
from omnirun.request.reference import Reference
from omnirun.request.request import Request
from omnirun.request.voices import Voice

__all__ = [
    "ABSENT",
    "Backend",
    "Checkpoint",
    "CodecBatch",
    "CodecState",
    "ConfigError",
    "Decoder",
    "DecoderFeatures",
    "DecoderSpec",
    "FlatLayout",
    "FrameLayout",
    "Linear",
    "LoadContext",
    "Loader",
    "MTPWeights",
    "Model",
    "PlainTokenizer",
    "Prompt",
    "PromptFeed",
    "Prompter",
    "Reader",
    "Reference",
    "Request",
    "RequestError",
    "Speech",
    "StreamingCodec",
    "TokenRule",
    "Voice",
    "VoiceConditioner",
    "Weights",
    "WholeTextFeed",
    "linear",
    "load_backbone",
    "normal_noise",
]
