"""The last token's hidden state from transformers: prompts sorted by length, in padded batches, without the head."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.helpers.sides import Generate


def load(path: str, batch_size: int) -> Generate:
    model = transformers.AutoModel.from_pretrained(path, dtype=torch.float32)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ordered = sorted(prompts, key=len)
        states = []
        for start in range(0, len(ordered), batch_size):
            batch = ordered[start : start + batch_size]
            # Attention is causal, so padding on the right needs no mask, and the quickest kernel can run.
            ids = pad_sequence([torch.tensor(prompt) for prompt in batch], batch_first=True)
            hidden = model(ids, use_cache=False).last_hidden_state
            states += hidden[range(len(batch)), [len(prompt) - 1 for prompt in batch]]
        return [0 for _ in states]

    return generate
