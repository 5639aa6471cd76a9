"""Merges a PEFT LoRA adapter into a model's tensors."""

from collections.abc import Callable, Mapping

from torch import Tensor


class Adapter:
    """version: A cache key that changes whenever the adapter does."""

    version: str

    def merger(self, shapes: Mapping[str, tuple[int, ...]]) -> Callable[[str, Tensor], Tensor]:
        """A function from a tensor's name and base value to its merged value."""
        raise NotImplementedError
