"""The one place where a checkpoint's tensors become a model's layers."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from omnirun.kernels import quantized
from omnirun.kernels.linear import Linear
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.places import Source, WeightPlaces
from omnirun.models.loading.tensor_file import in_memory
from omnirun.models.loading.weights import Weights

_MAX_COPIED_BYTES = 64 << 20  # a larger table is mapped from the weight cache, if there is one


@attrs.frozen
class Reader:
    """Loads the tensors under one name prefix, checks their shapes, and prepares them for a backend.

    `reader / "name"` goes one level down, as with a path:

        attention = reader / "layers.0.self_attn"
        out = (attention / "o_proj").linear(width, width)  # reads layers.0.self_attn.o_proj.weight
        norm = attention.tensor("q_norm.weight", head_size)

    Load matrices with `linear`, `joined` or `layer`, which quantize, pack and cache them as the engine is set to. Load
    a large embedding table with `table`, and everything else with `tensor`. None of the results depends on the
    checkpoint's files. A tensor that is missing or has another shape raises ConfigError.

    weights: The source of the tensors.
    backend: The device, dtype and kernels to load for.
    prefix: What is put before every name. It is empty, or ends with a dot.
    may_be_int4: Under int4, True gives 4 bits to every matrix that this reader loads, and False gives 8 to all.
        None leaves the choice to each matrix.
    """

    weights: Weights
    backend: Backend
    prefix: str = ""
    may_be_int4: bool | None = None

    def __truediv__(self, name: str) -> "Reader":
        """A reader for the tensors under `name`."""
        return Reader(self.weights, self.backend, f"{self.prefix}{name}.", self.may_be_int4)

    def with_backend(self, **changes: Any) -> "Reader":
        """A reader for the same tensors, with these fields of its backend changed, such as `quantizer=None`."""
        return attrs.evolve(self, backend=attrs.evolve(self.backend, **changes))

    @property
    def places(self) -> WeightPlaces:
        """Where the model keeps each tensor that can be updated. `tensor`, `linear` and `joined` note their own."""
        return self.backend.weight_places or WeightPlaces(self.backend.dtype, self.backend.kernels)

    def for_embeddings(self, depth: int, *, also_here: bool = True) -> "Reader":
        """The reader for the input embeddings of a backbone with `depth` layers. Without a pipeline, it is this one.

        With pipeline parallelism, the rank that has the first layer loads the embeddings. With `also_here`, so does the
        rank that samples, whose head may need them. Any other rank gets tensors on the meta device.
        """
        shard = self.backend.shard
        if shard is None:
            return self
        if shard.layers(depth).start == 0:
            return attrs.evolve(self, backend=shard.backend)
        if also_here:
            return self
        return attrs.evolve(self, backend=Backend(device=torch.device("meta"), dtype=self.backend.dtype))

    def deferred(self, name: str, *shape: int, rows: slice | None = None) -> Callable[[], Tensor]:
        """Check a tensor and count it as used, and return a function that reads it, or only those `rows` of it.

        The function gives what `stored` does. Call it inside the `matrix` of `layer`, which a warm start skips.
        """
        taken = self.weights.take(self.prefix + name, shape)
        return lambda: _read_to(self.backend.device, taken, rows=rows)

    def stored(self, name: str, *shape: int) -> Tensor:
        """A tensor on the backend's device, in the checkpoint's own dtype."""
        return self.deferred(name, *shape)()

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A copy of a tensor, on the backend's device and in its dtype."""
        tensor = self.stored(name, *shape).to(self.backend.dtype, copy=True)
        self.places.note_if_kept(self.prefix + name, tensor)
        return tensor

    def table(self, name: str, *shape: int) -> Tensor:
        """An embedding table on the backend's device, in the narrower of its own dtype and the backend's."""
        stored = self.weights.take(self.prefix + name, shape)
        narrower = min(stored.dtype, self.backend.dtype, key=lambda dtype: dtype.itemsize)
        return self.keep(name, stored, narrower)

    def keep(self, name: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Put a tensor that was taken from `weights` on the backend's device, apart from the checkpoint's files.

        A large one is mapped from the weight cache, where `name` is its key, so only the rows in use take memory.
        """
        device = self.backend.device
        cache = self.backend.weight_cache
        if cache is None or device.type != "cpu" or stored.numel() * dtype.itemsize <= _MAX_COPIED_BYTES:
            return _read_to(device, stored, dtype)
        description = (self.prefix + name, tuple(stored.shape), dtype)
        return cache.get_mapped(self.weights.version, description, lambda: _read_to(device, stored, dtype).contiguous())

    def linear(self, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """The `nn.Linear` at this prefix: `weight` [outputs, inputs], and with `bias` also `bias` [outputs]."""
        weight = self.deferred("weight", outputs, inputs)
        bias_vector = self.tensor("bias", outputs) if bias else None
        layer = self.layer("weight", (outputs, inputs), weight, bias_vector)
        self.places.note_matrix(layer.weight, (outputs, inputs), [Source(f"{self.prefix}weight", (outputs, inputs))])
        return layer

    def joined(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool,
        scale: Tensor | None = None,
        may_be_int4: bool = False,
    ) -> Linear:
        """Several `nn.Linear`s that have the same input, such as q, k and v, merged into one.

        `outputs` gives each one's name and number of outputs, in the order in which the results are concatenated.
        `scale` [all outputs] multiplies the results, and is folded into the weight and bias. `may_be_int4` is passed
        on to `layer`.
        """
        weights = [self.deferred(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        bias_vector = None
        if bias:
            bias_vector = torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()])
            if scale is not None:
                bias_vector = bias_vector * scale

        def join() -> Tensor:
            weight = torch.cat([read() for read in weights])
            return weight if scale is None else weight * scale[:, None]

        shape = (sum(outputs.values()), inputs)
        layer = self.layer("+".join(outputs), shape, join, bias_vector, may_be_int4=may_be_int4)
        if scale is None:
            sources = []
            first = 0
            for name, size in outputs.items():
                sources.append(Source(f"{self.prefix}{name}.weight", (size, inputs), first))
                if bias_vector is not None:
                    self.places.note(f"{self.prefix}{name}.bias", bias_vector[first : first + size])
                first += size
            self.places.note_matrix(layer.weight, shape, sources)
        return layer

    def layer(
        self,
        name: str,
        shape: tuple[int, int],
        matrix: Callable[[], Tensor],
        bias: Tensor | None = None,
        taps: int = 1,
        dilation: int = 1,
        *,
        may_be_int4: bool = False,
    ) -> Linear:
        """Make a `Linear` from any matrix: quantize it, pack it and cache it, as the backend is set to.

        `linear` and `joined` end here. Call it directly for a weight that must be rearranged, such as a convolution's.

        name: The matrix's key in the weight cache. It must be unique under this reader's prefix.
        shape: The matrix's shape, (outputs, taps * inputs).
        matrix: Computes the matrix. It is not called if the weight cache has the result. Take its tensors with
            `deferred` beforehand, so that they count as used and are read from disk only when they are needed.
        bias, taps, dilation: As in `Linear`.
        may_be_int4: Whether int4 may quantize the matrix to 4 bits. Otherwise it keeps at least 8.
        """
        backend = self.backend
        outputs, columns = shape
        dtype = backend.matrix_dtype or backend.dtype
        if self.may_be_int4 is not None:
            may_be_int4 = self.may_be_int4
        bits = backend.quantizer.bits(columns, may_be_int4=may_be_int4) if backend.quantizer else None
        if dtype == torch.int16:
            bits = 16

        def pack() -> Tensor:
            weight = in_memory(matrix())
            weight = quantized.quantize(weight, bits) if bits else weight.to(backend.device, dtype)
            return backend.kernels.pack(weight)

        if backend.weight_cache is None:
            packed = pack()
        else:
            description = (self.prefix + name, shape, bits, dtype)
            packed = backend.weight_cache.get(self.weights.version, description, pack)
        return Linear(packed, bias, outputs, taps, dilation, columns // taps)


def _read_to(
    device: torch.device, taken: Tensor, dtype: torch.dtype | None = None, rows: slice | None = None
) -> Tensor:
    """Nothing is read for the meta device, which holds the weights that another rank of a pipeline runs."""
    if device.type == "meta":
        taken = torch.empty(taken.shape, dtype=taken.dtype, device=device)
    return in_memory(taken, rows).to(device, dtype or taken.dtype)
