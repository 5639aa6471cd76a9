"""All of the compiler's use of torch's private API. If any of it fails, the Compiler says so and does without.

Importing Dynamo and Inductor takes seconds, so a CPU engine that finds its builds never calls into this file.
"""

import json
import re
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    "shape_padding": False,  # Inductor decides on it by timing, so two builds could round differently
    "fallback_random": True,  # a part that draws from torch's generator gets the numbers that it gets eagerly
}
SIZE_HINT = 16  # the size that Inductor assumes for a dynamic dimension when it tiles and parallelizes loops

_OMP_REGION = re.compile(r"^( *)#pragma omp parallel.*\n(?:.*\n)*?\1\}\n", re.MULTILINE)
_OMP_WORK = re.compile(
    r"^( *)#pragma omp (?:for|single)(?:.*collapse\((?P<collapsed>\d+)\))?.*\n(?:.*\n)*?\1\}\n", re.MULTILINE
)
_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double", "bool": "int32_t"}


class UnsupportedGraphError(Exception):
    """The generated code needs the runtime that prelude.h leaves out."""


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
    # Drop two lines: one checks the inputs, which function.py has done already, and one looks up GPU kernels.
    function = re.sub(r".*(__check_inputs_outputs|this->kernels_).*", "", generated[start:end])
    if "aoti_torch_proxy_executor" in function or "constants_->" in function:
        raise UnsupportedGraphError("it makes a constant tensor, or calls an op that has no C interface")
    dtypes = re.findall(r"^CACHE_TORCH_\w+\(\w+\);", generated, re.MULTILINE)
    loops = generated[end:].partition("#include <torch/csrc/inductor/cpp_prefix.h>")[2]
    return "\n".join([*dtypes, _with_caught_errors(loops), function])


def _with_caught_errors(loops: str) -> str:
    """Carry an exception, as from an index that is out of range, out of each parallel region.

    One that leaves an OpenMP construct would abort the process. Blocks are found by their indentation.
    """

    def catch_in_body(match: re.Match[str]) -> str:
        levels = int(match["collapsed"] or 1)  # the loops that OpenMP shares out must stay directly nested
        lines = match[0].splitlines(keepends=True)
        first = [number for number, line in enumerate(lines) if line.strip() == "{"][levels - 1] + 1
        catch = '} catch (...) { _Pragma("omp critical") error = std::current_exception(); }\n'
        return "".join([*lines[:first], "try {\n", *lines[first:-levels], catch, *lines[-levels:]])

    def rethrow_after(match: re.Match[str]) -> str:
        region = _OMP_WORK.sub(catch_in_body, match[0])
        return f"{{ std::exception_ptr error;\n{region}if (error) std::rethrow_exception(error); }}\n"

    return _OMP_REGION.sub(rethrow_after, loops)


def _c_shim(op: Any) -> tuple[str, str]:
    """The declaration and the body of the C function through which generated code calls one of omnirun's ops."""
    name = op.name().removeprefix("omnirun::")
    parameters = [f"{_C_TYPES[str(argument.type)]} {argument.name}" for argument in op._schema.arguments]
    values = [f"bool({x.name})" if str(x.type) == "bool" else x.name for x in op._schema.arguments]
    declaration = f"AOTITorchError aoti_torch_cpu_{name}({', '.join(parameters)}, AtenTensorHandle* result)"
    return declaration, f'{{ static const omnirun::Op op("{name}"); return op(result, {", ".join(values)}); }}'


def mark_dynamic(tensor: Tensor, shape: Sequence[str | int]) -> None:
    """Make the named dimensions unbacked, so that Dynamo specializes on no size, not even 1."""
    from torch._dynamo.decorators import mark_unbacked

    for dim, name in enumerate(shape):
        if isinstance(name, str):
            mark_unbacked(tensor, dim, hint_override=SIZE_HINT, shape_id=name)


def tracing() -> AbstractContextManager[object]:
    """Settings under which Dynamo heeds those marks inside an nn.Module too."""
    import torch._dynamo

    settings: AbstractContextManager[object] = torch._dynamo.config.patch(
        force_nn_module_property_static_shapes=False, specialize_float=True, suppress_errors=False
    )
    return settings


def tracing_errors() -> tuple[type[Exception], ...]:
    """What Dynamo raises for code that it cannot trace, and not for a failure of Inductor or of the machine."""
    from torch._dynamo import exc
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode

    return exc.Unsupported, exc.UserError, exc.TorchRuntimeError, ConstraintViolationError, GuardOnDataDependentSymNode


def find_size(size: fx.Node, inputs: Sequence[fx.Node]) -> tuple[fx.Node, int] | None:
    """If this input of a Dynamo graph is a dynamic size, the input tensor and the dimension that have it."""
    wanted = size.meta["example_value"]
    for node in inputs:
        example = node.meta["example_value"]
        if isinstance(example, Tensor) and isinstance(wanted, torch.SymInt):
            for dim, symbol in enumerate(example.shape):
                if str(symbol) == str(wanted):
                    return node, dim
    return None


def checks_of(size: fx.Node) -> list[fx.Node] | None:
    """The nodes by which Dynamo asserts that a dynamic size is in range. None if the graph has another use for it."""
    assertions = [user for comparison in size.users for user in comparison.users]
    is_all = all(comparison.users for comparison in size.users)
    is_all = is_all and all(node.target is torch.ops.aten._assert_scalar.default for node in assertions)
    return [*size.users, *assertions] if is_all else None


def version_of(value: object) -> int | None:
    """A count that each write to a tensor raises."""
    return value._version if isinstance(value, Tensor) else None


def fresh_copy(function: Any) -> Callable[..., Any]:
    """Dynamo keeps builds on a function's code object. A copy of it holds only its own."""
    return types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )


def compile_without_guards(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """torch.compile, keeping none of Dynamo's guards: whatever changes later, the first build is the only one."""
    options = OPTIONS | {"guard_filter_fn": lambda guards: [False] * len(guards)}
    if device.type == "cpu":
        options |= {"cpp_wrapper": True, "cpp.vec_isa_ok": True}  # one C++ file a graph, not one a kernel
        options |= {"cpp.threads": 1}  # in a parallel loop, an index that is out of range would abort the process
    return torch.compile(fresh_copy(function), fullgraph=True, dynamic=False, options=options)
