"""Adapters that PEFT makes and saves, with seeded values in place of training."""

import copy
import warnings

import peft
import torch


def save_adapter(model, folder, *, untrained=None, seed=0, save_embedding_layers="auto", **options):
    """Wraps `model` in place. Parameters whose names hold `untrained` stay as PEFT made them."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], **options})
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT comments on tied embeddings, and on what it saves
        torch.manual_seed(seed)
        wrapped = peft.get_peft_model(model, config)
        for name, weight in wrapped.named_parameters():
            if weight.requires_grad and not (untrained and untrained in name):
                weight.data += 0.1 * torch.randn_like(weight)
        wrapped.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return wrapped.eval()


def adapted_copy(model, folder, **options):
    return save_adapter(copy.deepcopy(model), folder, **options)
