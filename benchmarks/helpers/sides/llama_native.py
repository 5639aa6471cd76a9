"""llama.cpp or ik_llama.cpp through its C API, as llama-batched-bench drives it, with a greedy choice of tokens."""

import ctypes
import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import gguf
import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 that the checkpoint holds
import numpy as np
from safetensors.numpy import load_file

from benchmarks.helpers.sides import Generate

_POSITIONS = 8192  # for all sequences together
_LIBRARIES = Path(sys.prefix) / "build" / "bin"


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
    save(writer)


def bindings(is_fork: bool) -> ModuleType:
    if is_fork:
        os.environ["IK_LLAMA_CPP_LIB_PATH"] = str(_LIBRARIES / "libllama.so")
        from ik_llama_cpp import _ctypes_api as api
    else:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(_LIBRARIES)
        import llama_cpp as api

        api._logger.set_verbose(False)
    api.llama_backend_init()
    return api


def load(folder: str, kind: str, is_fork: bool) -> Generate:
    api = bindings(is_fork)
    model_params = api.llama_model_default_params()
    if is_fork:  # The original repacks its weights by default.
        model_params.repack_tensors = model_params.merge_qkv = model_params.use_thp = True
        model_params.use_mmap = False
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_gguf(Path(folder), gguf.GGMLQuantizationType[kind], file.name)
        model = api.llama_model_load_from_file(file.name.encode(), model_params)
    batch = api.llama_batch_init(_POSITIONS, 0, 1)
    vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    @functools.cache
    def context_for(sequences: int) -> int:
        """Flash attention is on by default in both."""
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = _POSITIONS
        params.n_seq_max = sequences
        if is_fork and sequences > 1:  # Its flash attention fails an assertion on a batch of sequences.
            params.flash_attn = False
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        return api.llama_init_from_model(model, params)

    def forget(context: int) -> None:
        """Empties the KV cache, without taking the time to zero it."""
        if is_fork:
            api._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(context), -1, -1, -1)
        else:
            api.llama_memory_clear(api.llama_get_memory(context), False)

    def step(context: int, pieces: list[list[int]], start: int) -> list[list[int]]:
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
        context = context_for(len(prompts))
        forget(context)
        steps = [step(context, prompts, 0)]
        while len(steps) < count:
            steps.append(step(context, steps[-1], len(prompts[0]) + len(steps) - 1))
        return [len(tokens) for tokens in zip(*steps, strict=True)]

    return generate
