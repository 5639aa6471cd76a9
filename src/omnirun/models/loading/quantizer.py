"""Decides how many bits each of a model's matrices keeps."""

import logging

import attrs

from omnirun.config.schema import Recipe
from omnirun.kernels import quantized

logger = logging.getLogger(__name__)


@attrs.frozen
class Quantizer:
    recipe: Recipe
    everywhere: bool = False  # whether int4 also covers the matrices that lose the most by it, as a drafter's may
    _warned_widths: set[int] = attrs.field(init=False, factory=set, eq=False)

    def bits(self, inputs: int, *, may_be_int4: bool) -> int | None:
        """The bits for a matrix with this many inputs, or None if they are not a multiple of the group size.

        Under int4, a matrix gets 4 bits if it `may_be_int4`, and otherwise 8.
        """
        bits = 4 if (may_be_int4 or self.everywhere) and self.recipe == "int4" else 8
        group = quantized.group_size(bits)
        if inputs % group == 0:
            return bits
        if inputs not in self._warned_widths and not self.everywhere:  # nobody asked for a drafter's copy
            logger.warning("matrices with %d inputs stay unquantized, as that is no multiple of %d", inputs, group)
        self._warned_widths.add(inputs)
        return None
