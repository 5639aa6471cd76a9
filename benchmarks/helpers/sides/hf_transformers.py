"""transformers' `generate`, greedy, as its documentation uses it."""

import torch
import transformers

from benchmarks.helpers.sides import Generate


def load(path: str, dtype: str) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return [len(row) - ids.shape[1] for row in output]

    return generate
