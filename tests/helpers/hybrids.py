"""Tiny checkpoints of the families that have recurrent layers."""

import json

import torch
import transformers
from safetensors.torch import save_file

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
_WINDOW = {"sliding_window": 6}
_BOTH_ATTENTIONS = "sliding_attention", "full_attention"
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | _EXPERTS | _SHARED,
    "qwen3_next": DELTA | _EXPERTS | _SHARED,
    "olmo_hybrid": DELTA | {"pad_token_id": 0},
    "lara_mini": DELTA | _EXPERTS | _SHARED | _WINDOW | {"layer_types": ["linear_attention", *_BOTH_ATTENTIONS]},
    "lfm3": _CONV | _WINDOW | {"layer_types": ["conv", *_BOTH_ATTENTIONS], "head_dim": 16, "pad_token_id": 0},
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


def publish_qwen3_5(text, folder):
    """Saves a text model as Qwen3.5 is published, and rounds it to what is saved. Returns the MTP layer's own tensors.

    That is beside a vision tower, and in bfloat16 but for two tensors of each mixer. The rest of the MTP layer is the
    model's layer of attention, with a tensor for each expert's matrix.
    """
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    kind = text.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(kind, text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    in_float32 = "A_log", "linear_attn.norm.weight"
    for name, weight in text.named_parameters():
        weight.data = weight.data if name.endswith(in_float32) else weight.data.bfloat16().float()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())

    generator = torch.Generator().manual_seed(0)
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    own = {name: torch.randn(48, generator=generator) for name in norms}
    own["fc"] = 0.1 * torch.randn(48, 96, generator=generator)
    tensors = whole.state_dict() | {f"mtp.{name}.weight": x for name, x in own.items()}
    tensors |= text.model.layers[1].state_dict(prefix="mtp.layers.0.")
    experts = "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" in tensors:
        stacks = *tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1), tensors.pop(f"{experts}.down_proj")
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{experts}.{number}.{name}_proj.weight": x for number, x in enumerate(stack)}

    file = "model.safetensors-00001-of-00001.safetensors"
    save_file({name: x if name.endswith(in_float32) else x.bfloat16() for name, x in tensors.items()}, folder / file)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    values = json.loads(config.to_json_string()) | {"architectures": [type(whole).__name__], "dtype": None}
    values["text_config"]["dtype"] = "bfloat16"
    (folder / "config.json").write_text(json.dumps(values))
    return {name: x.bfloat16().float() for name, x in own.items()}
