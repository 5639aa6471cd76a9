"""Small models, prompts and a steered reference, for the tests of what a researcher reads and changes."""

import contextlib
import random

import torch

CRAMPED = "scheduler.max_step_tokens=13", "scheduler.max_batch=4", "cache.block_size=4", "cache.num_blocks=18"
FAMILIES = {
    "llama": {"num_hidden_layers": 8},  # it is compiled as two stacks
    "gemma2": {"num_hidden_layers": 8, "head_dim": 12, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
}


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def prompts_of(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, 300), k=length) for length in lengths]


@contextlib.contextmanager
def hooked(model, steer, prompt_length):
    """Steers transformers' model with forward hooks. Gives the inputs that the layers then get, by layer."""
    inputs = {}

    def hook(number):
        def add(layer, args, kwargs):
            is_output = (kwargs["position_ids"] >= prompt_length)[..., None]
            hidden = args[0]
            for entry in (x for x in steer if x["layer"] == number):
                where = {"prompt": ~is_output, "output": is_output}.get(entry.get("positions"), 1)
                hidden = hidden + entry.get("scale", 1) * torch.as_tensor(entry["vector"]) * where
            inputs[number] = hidden[0]
            return (hidden, *args[1:]), kwargs

        return add

    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(model.model.layers):
            stack.enter_context(layer.register_forward_pre_hook(hook(number), with_kwargs=True))
        yield inputs
