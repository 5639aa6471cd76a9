"""A user's sampler whose tokens can be foreseen. Tests also copy this file into a project, so it imports no other."""

import attrs


class CountingSampler:
    """Written against the Protocol alone: it counts up from `start`, a position at a time."""

    @attrs.frozen
    class Config:
        start: int = 0

    def __init__(self, config, context):
        self.start = config.start

    def admit(self, slot, request):
        pass

    def __call__(self, logits, slots, positions):
        return self.start + positions
