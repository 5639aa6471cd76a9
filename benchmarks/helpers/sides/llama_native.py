"""llama.cpp through its C API, as llama-batched-bench drives it, with a greedy choice of tokens."""

import json
import os
import tempfile
from pathlib import Path

import gguf
import llama_cpp as api
import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 that the checkpoint holds
import numpy as np
from safetensors.numpy import load_file

from benchmarks.helpers.sides import Generate

_SEQUENCES, _POSITIONS = 32, 256


def write_gguf(folder: Path, kind: gguf.GGMLQuantizationType, path: str) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
        weight, theirs = stored.astype(np.float32), names.get_name(name, try_suffixes=[".weight"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, where transformers pairs halves
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(theirs, gguf.quants.quantize(weight, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(folder: str, kind: str) -> Generate:
    api._logger.set_verbose(False)
    api.llama_backend_init()
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_gguf(Path(folder), gguf.GGMLQuantizationType[kind], file.name)
        model = api.llama_model_load_from_file(file.name.encode(), api.llama_model_default_params())
    params = api.llama_context_default_params()
    params.n_ctx = params.n_batch = _SEQUENCES * _POSITIONS
    params.n_seq_max, params.flash_attn_type = _SEQUENCES, api.LLAMA_FLASH_ATTN_TYPE_ENABLED
    params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
    context, batch = api.llama_init_from_model(model, params), api.llama_batch_init(params.n_batch, 0, 1)
    vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def step(pieces: list[list[int]], start: int) -> list[list[int]]:
        row, ends = 0, []
        for sequence, piece in enumerate(pieces):
            for position, token in enumerate(piece, start):
                batch.token[row], batch.pos[row], batch.n_seq_id[row] = token, position, 1
                batch.seq_id[row][0], batch.logits[row] = sequence, position == start + len(piece) - 1
                row += 1
            ends.append(row - 1)
        batch.n_tokens = row
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return [[int(np.ctypeslib.as_array(api.llama_get_logits_ith(context, i), [vocab]).argmax())] for i in ends]

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        api.llama_memory_clear(api.llama_get_memory(context), False)
        steps = [step(prompts, 0)]
        while len(steps) < count:
            steps.append(step(steps[-1], len(prompts[0]) + len(steps) - 1))
        return [len(tokens) for tokens in zip(*steps, strict=True)]

    return generate
