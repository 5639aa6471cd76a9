"""Remembers where a model keeps each tensor of its checkpoint, so that new values can be written there."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.kernels import Kernels, quantized
from omnirun.kernels.packing import is_packed, stripe_quantized, stripe_words, unpack_floats
from omnirun.system.checking import unknown

_QUANTIZED_BITS = {torch.int8: 8, torch.uint8: 4}  # by the dtype of a packed matrix


class Source(NamedTuple):
    """A tensor of the checkpoint that is some of a matrix's rows."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0
    arrange: Callable[[Tensor], Tensor] = lambda x: x  # -> [rows, inputs]


@attrs.frozen(eq=False)
class _Matrix:
    weight: Tensor  # in any layout that `Reader.layer` gives it
    shape: tuple[int, int]
    experts_dim: int | None  # where the weight has been cut into experts, which adds that dimension


class _Rows(NamedTuple):
    matrix: _Matrix
    source: Source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape


class _Copy(NamedTuple):
    find: Callable[[], Tensor | None]  # gives None if the loader has kept only something that it derived
    shape: tuple[int, ...]  # of the checkpoint's tensor, which is broadcast into this copy
    may_widen: bool = False  # whether it may be narrower than the model only because the checkpoint was


class WeightPlaces:
    """Filled while a model loads. A tensor without a place cannot be updated.

    aliases: Other names for a tensor, such as that of a tied head.
    unused: Glob patterns for the tensors that a checkpoint may hold and the model does not read.
    refusal: Why no tensor of this model can be updated, if none can.
    """

    def __init__(self, dtype: torch.dtype, kernels: Kernels) -> None:
        self.aliases: dict[str, str] = {}
        self.unused: list[str] = []
        self.refusal: str | None = None
        self._dtype = dtype
        self._kernels = kernels
        self._places: dict[str, tuple[_Copy | _Rows, ...]] = {}
        self._hooks: list[Callable[[], object]] = []

    def note(self, name: str, tensor: Tensor, shape: tuple[int, ...] | None = None, *, may_widen: bool = True) -> None:
        """The model keeps the tensor `name` in this one. With `may_widen`, it reads that in any dtype."""
        self._add(name, _Copy(lambda: tensor, shape or tuple(tensor.shape), may_widen))

    def note_if_kept(self, name: str, tensor: Tensor) -> None:
        self._add(name, _Copy(weakref.ref(tensor), tuple(tensor.shape)))

    def note_matrix(
        self, weight: Tensor, shape: tuple[int, int], sources: Sequence[Source], experts_dim: int | None = None
    ) -> None:
        matrix = _Matrix(weight, shape, experts_dim)
        for source in sources:
            self._add(source.name, _Rows(matrix, source))

    def after_update(self, hook: Callable[[], object]) -> None:
        """`hook` renews something that the model has derived from its weights."""
        self._hooks.append(hook)

    def copy(self) -> "WeightPlaces":
        """The places so far. What is loaded later, such as a drafter's layers, is not the model's."""
        other = copy.copy(self)
        other._places = dict(self._places)
        other._hooks = list(self._hooks)
        return other

    def check(self, tensors: Mapping[str, Tensor]) -> "WeightUpdate":
        """Raises ValueError unless every tensor can be written. It changes nothing."""
        if self.refusal:
            raise ValueError(self.refusal)
        if not isinstance(tensors, Mapping):
            raise ValueError("update_weights takes a mapping from names to tensors, such as model.state_dict().")
        update = WeightUpdate(self._dtype, self._kernels, self._hooks)
        checked: dict[str, Tensor] = {}
        for given_name, given in tensors.items():
            name = self.aliases.get(given_name, given_name)
            places = [x for x in self._places.get(name, ()) if isinstance(x, _Rows) or x.find() is not None]
            if not places:
                if given_name in self.aliases or any(fnmatchcase(str(name), glob) for glob in self.unused):
                    continue  # such as a multimodal checkpoint's vision tower
                raise ValueError(f"{unknown('tensor', str(given_name), self._places)[:300]}")
            if not isinstance(given, Tensor) or given.layout != torch.strided or given.is_meta or given.is_complex():
                raise ValueError(f"{given_name} must be a dense tensor of real numbers.")
            if given.shape != places[0].shape:
                raise ValueError(f"{given_name} has shape {list(given.shape)}, and must have {list(places[0].shape)}.")
            values = given.detach()
            if name in checked:
                if not (values.is_set_to(checked[name]) or torch.equal(values, checked[name])):
                    raise ValueError(f"{given_name} and {name} are tied, and got different values. Give one.")
                continue
            checked[name] = values
            for place in places:
                update.add(given_name, place, values)
        return update

    def _add(self, name: str, place: _Copy | _Rows) -> None:
        name = self.aliases.get(name, name)
        self._places[name] = (*self._places.get(name, ()), place)


class WeightUpdate:
    """New values that have been checked, each with its place.

    Where a float32 model's checkpoint has 16 bits, only those are kept. Values that need more widen their place.

    has_widened: Whether `write` has changed some tensor's dtype.
    """

    def __init__(self, dtype: torch.dtype, kernels: Kernels, hooks: Sequence[Callable[[], object]]) -> None:
        self.has_widened = False
        self._dtype = dtype
        self._kernels = kernels
        self._hooks = hooks
        self._copies: list[tuple[Tensor, Tensor, bool]] = []  # a target, its values, and whether it may widen
        self._matrices: defaultdict[_Matrix, list[tuple[Source, Tensor]]] = defaultdict(list)

    def add(self, name: str, place: _Copy | _Rows, values: Tensor) -> None:
        """Raises ValueError."""
        target = place.find() if isinstance(place, _Copy) else None
        if target is None or target.is_floating_point():
            is_real = values.is_floating_point() and values.dtype.itemsize > 1
            if not is_real or (values.numel() and not torch.stack(values.aminmax()).to(self._dtype).isfinite().all()):
                raise ValueError(f"{name} must hold floats of 16 bits or more that are finite in {self._dtype}.")
        if isinstance(place, _Rows):
            self._matrices[place.matrix].append((place.source, values))
            return
        assert target is not None
        is_narrow = target.dtype != self._dtype and target.dtype.itemsize <= self._dtype.itemsize
        may_widen = place.may_widen and is_narrow
        if may_widen and target.is_cuda and not _fits(values.to(self._dtype), target.dtype):  # a graph has its address
            raise ValueError(f"on a GPU, {name} stays in its checkpoint's {target.dtype}. Round it to that first.")
        self._copies.append((target, values, may_widen))

    def write(self) -> None:
        try:
            for target, values, may_widen in self._copies:
                if may_widen:
                    values = values.to(self._dtype)
                if may_widen and not _fits(values, target.dtype):
                    self.has_widened = True
                    target.data = torch.empty_like(target, dtype=self._dtype)
                target.copy_(values)
            for matrix, given in self._matrices.items():
                pieces = [(source.first_row, source.arrange(values)) for source, values in given]
                self._write_matrix(matrix, pieces)
        finally:
            for hook in self._hooks:
                hook()

    def _write_matrix(self, matrix: _Matrix, pieces: list[tuple[int, Tensor]]) -> None:
        """Each piece is some rows [rows, inputs], with the index of the first."""
        dim = matrix.experts_dim
        weight = matrix.weight if dim is None else matrix.weight.flatten(dim, dim + 1)
        outputs, inputs = matrix.shape
        is_given = torch.zeros(outputs + -outputs % quantized.PANEL, dtype=torch.bool, device="cpu")
        for first, rows in pieces:
            is_given[first : first + len(rows)] = True

        if weight.dtype in _QUANTIZED_BITS:
            whole = _with_rows(torch.zeros(matrix.shape, dtype=torch.float32, device="cpu"), pieces)
            _write_quantized(weight, whole, is_given)
            return
        if not is_packed(weight):
            _with_rows(weight, pieces)
            return
        if not is_given[:outputs].all():
            whole = _with_rows(unpack_floats(weight)[:outputs, :inputs].to(self._dtype), pieces)
        elif len(pieces) == 1:
            whole = pieces[0][1].to("cpu", self._dtype)
        else:
            whole = _with_rows(torch.empty(matrix.shape, dtype=self._dtype, device="cpu"), pieces)

        keeps_upper_halves = weight.dtype == torch.int16
        if keeps_upper_halves and not _fits(whole, torch.bfloat16):
            self.has_widened = True
            wide = self._kernels.place(stripe_words(whole)).view(torch.float32)
            matrix.weight.data = wide if dim is None else torch.unflatten(wide, dim, (matrix.weight.shape[dim], -1))
        else:
            weight.view(torch.int32).copy_(stripe_words(whole.bfloat16() if keeps_upper_halves else whole))


def _write_quantized(weight: Tensor, whole: Tensor, is_given: Tensor) -> None:
    """Each output is quantized by itself, so the bytes of those that are not given stay as they are."""
    bits = _QUANTIZED_BITS[weight.dtype] if is_packed(weight) else quantized.bits_of(weight)
    new = quantized.quantize(whole, bits)
    is_new = quantized.bytes_of_outputs(is_given, new)
    if is_packed(weight):
        new = stripe_quantized(new)
        is_new = stripe_quantized(is_new)
    weight.copy_(new.where(is_new != 0, weight))


def _with_rows(matrix: Tensor, pieces: list[tuple[int, Tensor]]) -> Tensor:
    for first, rows in pieces:
        matrix[first : first + len(rows)].copy_(rows)
    return matrix


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds these values exactly. The first row usually shows it if not."""
    return all(torch.equal(x, x.to(dtype).to(x.dtype)) for x in (values[:1], values))
