"""All of the compiler's use of torch's private API. If any of it fails, the Compiler says so and does without.

Importing Dynamo and Inductor takes seconds, so a CPU engine that finds its builds never calls into this file.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Inductor decides by timing whether to pad a matrix product, so with `shape_padding` two builds may round differently.
OPTIONS: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False, "shape_padding": False}
SIZE_HINT = 16  # the size that Inductor assumes for a dynamic dimension when it tiles and parallelizes loops

_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double", "bool": "int32_t"}


class GeneratedCode(NamedTuple):
    source: str  # C++ that follows prelude.h
    flags: list[str]  # for the C++ compiler


def generate_cpp(
    program: "torch.export.ExportedProgram", inputs: Sequence[Tensor], folder: Path, threads: int
) -> GeneratedCode:
    """Lower a program with AOTInductor. Its loops run on at most `threads` threads."""
    import torch._inductor

    ops = {node.target for node in program.graph.nodes if str(node.target).startswith("omnirun.")}
    shims = {op: _c_shim(op) for op in ops}
    options = OPTIONS | {
        "cpp.threads": threads,
        "cpp.vec_isa_ok": True,  # trusting the processor's flags saves several trial builds
        "aot_inductor.output_path": str(folder),
        "aot_inductor.package": True,
        "aot_inductor.package_cpp_only": True,
        "aot_inductor.precompile_headers": False,
        "aot_inductor.custom_ops_to_c_shims": {op: [declaration] for op, (declaration, _) in shims.items()},
    }
    torch._inductor.aot_compile(program.module(), tuple(inputs), options=options)

    [generated] = [path.read_text() for path in folder.rglob("*.wrapper.cpp")]
    definitions = [f'extern "C" {declaration} {body}' for declaration, body in shims.values()]
    source = "\n".join([*definitions, _without_runtime(generated)])
    [saved] = [json.loads(path.read_text()) for path in folder.rglob("*_compile_flags.json")]
    flags = [f"-D{name.strip()}" for name in saved["definitions"]]
    flags += [f"-I{path}" for path in saved["include_dirs"]]
    options_and_values = [f"-{flag}" for flag in saved["cflags"]] + saved["passthrough_args"]
    flags += " ".join(options_and_values).split()  # one entry may hold several arguments
    return GeneratedCode(source, flags)


def _without_runtime(generated: str) -> str:
    """Cut AOTInductor's C++ down to its fused loops, and the function that calls them and omnirun's ops in order."""
    start = generated.index("void AOTInductorModel::run_impl(")
    end = generated.index("} // AOTInductorModel::run_impl", start) + 1
    # Drop two lines: one checks the inputs, which signature.py has done already, and one looks up GPU kernels.
    function = re.sub(r".*(__check_inputs_outputs|this->kernels_).*", "", generated[start:end])
    if "aoti_torch_proxy_executor" in function or "constants_->" in function:
        raise RuntimeError("the graph holds a constant tensor, or an op without a C interface")
    dtypes = re.findall(r"^CACHE_TORCH_\w+\(\w+\);", generated, re.MULTILINE)
    loops = generated[end:].partition("#include <torch/csrc/inductor/cpp_prefix.h>")[2]
    return "\n".join([*dtypes, loops, function])


def _c_shim(op: Any) -> tuple[str, str]:
    """The declaration and the body of the C function through which generated code calls one of omnirun's ops."""
    name = op.name()
    parameters = [f"{_C_TYPES[str(argument.type)]} {argument.name}" for argument in op._schema.arguments]
    values = [f"bool({x.name})" if str(x.type) == "bool" else x.name for x in op._schema.arguments]
    function = name.replace("omnirun::", "aoti_torch_cpu_")
    declaration = f"AOTITorchError {function}({', '.join(parameters)}, AtenTensorHandle* result)"
    return declaration, f'{{ return omnirun::call_op("{name}", result, {", ".join(values)}); }}'


def mark_dynamic(tensor: Tensor, shape: Sequence[str | int]) -> Tensor:
    """An alias of `tensor` whose named dimensions are unbacked, so that Dynamo specializes on no size, not even 1."""
    from torch._dynamo.decorators import mark_unbacked

    alias = tensor.detach()
    for dim, name in enumerate(shape):
        if isinstance(name, str):
            mark_unbacked(alias, dim, hint_override=SIZE_HINT, shape_id=name)
    return alias


def compile_without_guards(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """torch.compile, keeping none of Dynamo's guards: whatever changes later, the first build is the only one."""
    options = OPTIONS | {"guard_filter_fn": lambda guards: [False] * len(guards)}
    if device.type == "cpu":
        options |= {"cpp_wrapper": True, "cpp.vec_isa_ok": True}  # one C++ file a graph, not one a kernel
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
