"""The stock layer under `compile.fused_products`, where a GPU kernel joins each product with the steps around it.

Like cpu/decoder.cpp, it reads only a DecoderLayer's weights. It cannot go through `attend` and `feed_forward`, since
the norms and the residuals that it fuses lie outside those methods.
"""

from torch import Tensor

from omnirun.kernels import Kernels, Op, ProductShape
from omnirun.kernels.linear import Linear
from omnirun.kernels.norm import rms_norm
from omnirun.models.layers.decoder_layer import DecoderLayer
from omnirun.models.layers.mlp import MLP, GeluMLP
from omnirun.models.layers.paged_attention import PagedAttention


def run_fused_products(layer: DecoderLayer, x: Tensor, attention: PagedAttention, project: Op) -> Tensor:
    """Equals `layer(x, attention)`. `project` is called like the one in kernels/products.py."""
    qkv = project(x, layer.qkv, norm=layer.attention_norm, eps=layer.eps)
    x = project(attention.from_qkv(qkv, layer.qk_norm, layer.eps), layer.out, residual=x)
    if not isinstance(layer.mlp, MLP):
        return x + layer.feed_forward(rms_norm(x, layer.mlp_norm, layer.eps))
    inner = project(x, layer.mlp.gate_up, norm=layer.mlp_norm, eps=layer.eps, gated=True)
    return project(inner, layer.mlp.down, residual=x)


def choose_project(layer: DecoderLayer, kernels: Kernels) -> Op | None:
    """The kernel for a small batch's products in layers like this one, if there is one."""
    dtype = layer.attention_norm.dtype
    if layer.qkv.weight.dtype != dtype:  # a codec's matrices may be narrower than its signals
        return None
    if layer.attention_norm.dim() != 1 or isinstance(layer.mlp, GeluMLP):  # the kernel has only RMS norms and gates
        return None

    def shape(matrix: Linear, **around: bool) -> ProductShape:
        assert matrix.inputs is not None
        return ProductShape(matrix.inputs, matrix.outputs, dtype, matrix.bias is not None, **around)

    shapes = [shape(layer.qkv, norm=True), shape(layer.out, residual=True)]
    if isinstance(layer.mlp, MLP):
        shapes += [shape(layer.mlp.gate_up, norm=True, gated=True), shape(layer.mlp.down, residual=True)]
    return kernels.fused_project(tuple(shapes))
