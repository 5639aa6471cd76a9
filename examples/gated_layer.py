"""A decoder layer of your own: each token's MLP output is scaled by a learned gate.

    PYTHONPATH=examples omnirun +runner=ar model.layer._target_=gated_layer.GatedLayer \
        +model.layer.gates=gates.safetensors

The file has `N.weight` [1, width] and `N.bias` [1] for each layer N. Without it the gates are nearly open.
"""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from omnirun import models


class GatedLayer(models.DecoderLayer):
    def __init__(self, context: models.LayerContext, gates: str | None = None) -> None:
        super().__init__(context)
        self.gate = nn.Linear(context.spec.hidden_size, 1)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, 6.0)
        if gates:
            tensors = load_file(gates)
            self.gate.load_state_dict({name: tensors[f"{context.index}.{name}"] for name in ("weight", "bias")})

    def feed_forward(self, x: Tensor) -> Tensor:
        return super().feed_forward(x) * torch.sigmoid(self.gate(x))
