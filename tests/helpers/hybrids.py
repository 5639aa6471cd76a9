"""Tiny checkpoints of the families that have recurrent layers."""

import torch

_MIXED = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA = _MIXED | {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED = {"shared_expert_intermediate_size": 24}
_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | _EXPERTS | _SHARED,
    "qwen3_next": DELTA | _EXPERTS | _SHARED,
    "olmo_hybrid": DELTA | {"pad_token_id": 0},
    "lfm2": _CONV | {"conv_bias": True},
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "head_dim": 12, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "granitemoehybrid": _MIXED | _MAMBA | {"num_local_experts": 3, "shared_intermediate_size": 24},
    "bamba": _MAMBA | {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "falcon_h1": _MAMBA
    | {"mamba_d_ssm": 96, "embedding_multiplier": 2.0, "lm_head_multiplier": 0.5, "ssm_in_multiplier": 1.5}
    | {"ssm_multipliers": [0.5, 0.8, 1.1, 1.4, 1.7]},
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "M*-M", "head_dim": 12, "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 8, "n_groups": 2},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "linear_attention"]}
    | {"n_mamba_heads": 8, "mamba_d_state": 8, "chunk_size": 16, "num_key_value_heads": 4},
}


def make_hybrid(make_text_model, family, **changes):
    """A model and its folder. Its states decay slowly, so that a wrong one shows for many positions."""
    model, folder = make_text_model(family, **HYBRIDS[family] | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight -= 3
    model.save_pretrained(folder)
    return model, folder
