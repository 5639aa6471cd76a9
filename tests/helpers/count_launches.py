"""Counts the kernel launches in one decode step at batch 1, on the card that offline_inductor.py stands in for.

    python -m tests.helpers.count_launches +runner=ar_mtp model=qwen3_tts_1_7b

A request runs through the real step loop. Each call of a compiled function adds the launches in its generated code,
omnirun's ops run their own Python down to each Triton launch, and any other op that writes GPU memory counts as one.
That is a lower bound, since cuBLAS, cuDNN and PyTorch may each use several kernels for one call.
"""

import argparse
import contextlib
import json
import re
from collections import Counter, defaultdict
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from omnirun import Request
from omnirun.engine.step.protocols import Submission
from omnirun.runner.output import AsyncModelRunnerOutput
from omnirun.runner.runner import Runner
from omnirun.runner.sampling.token_chooser import TokenChooser
from omnirun.runner.transfer import Download
from tests.helpers.offline_inductor import Build, new_mtp_cache, offline_engine
from tests.helpers.simulated_cuda import EMPTY
from tests.helpers.support import prepared

aten = torch.ops.aten
KINDS = "inductor", "extern", "triton", "eager"
_NO_KERNEL = {*EMPTY, aten._unsafe_view, aten.lift_fresh}
_STEPS = 4  # The last is a plain decode: it has no prompt, no new block and nothing to make for the first time.


def launches_in(code):
    """The launches in a generated `call`, by kind, and the calls of omnirun's ops in it, by name."""
    body = code[code.index("def call(") :].partition("\ndef ")[0]
    body = re.sub(r"#.*", "", body)
    kernels = re.findall(r"\w+\.run\(", body)
    externs = re.findall(r"extern_kernels\.\w+\(|\baten\.[\w.]+\(|\.copy_\(", body)
    ops = re.findall(r"torch\.ops\.omnirun\.(\w+)", body)
    return Counter(inductor=len(kernels), extern=len(externs)), Counter(ops)


class LaunchCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.units = defaultdict(Counter)
        self.unit = "other"
        self.ops = None  # inside a compiled function, whose code is counted instead: omnirun's ops that it has called

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "omnirun":
            if self.ops is not None:
                self.ops[func.overloadpacket.__name__] += 1
            with mock.patch.object(self, "ops", None), self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if func.namespace == "aten" and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if self.ops is None and func.namespace == "aten" and not func.is_view and func.overloadpacket not in _NO_KERNEL:
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.units[self.unit]["eager"] += any(x.is_cuda and x.numel() for x in tensors)
        return result

    def run_build(self, build, *args):
        launches, ops = launches_in(build.code)
        self.units[self.unit].update(launches)
        with mock.patch.object(self, "ops", Counter()):
            result = build.function(*args)
            assert self.ops == ops, f"{build.function.__name__} calls {self.ops}, and its code calls {ops}"
        return result

    def launch_triton(self, *args, **kwargs):
        self.units[self.unit]["triton"] += 1

    def naming(self, unit, owner, method):
        """A patch under which the launches of this method belong to `unit`."""
        original = getattr(owner, method)

        def named(*args, **kwargs):
            with mock.patch.object(self, "unit", unit):
                return original(*args, **kwargs)

        return mock.patch.object(owner, method, named)


def count_step(loop):
    """Unit -> kind -> launches. The codec's are those of one chunk, which only some steps have."""
    counter, runner, get_output = LaunchCounter(), loop.runner, AsyncModelRunnerOutput.get_output
    model, parts = runner.context.model, runner.parts

    def on_host(output):
        with _disable_current_modes():
            return get_output(output)

    patches = [
        mock.patch.object(Build, "__call__", lambda *args: counter.run_build(*args)),
        mock.patch.object(JITFunction, "run", counter.launch_triton),
        mock.patch.object(torch.Tensor, "pin_memory", lambda x: x),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cuda.stream"),
        mock.patch.object(Download, "wait", return_value=lambda x: torch.zeros(x.shape, dtype=x.dtype)),
        mock.patch.object(AsyncModelRunnerOutput, "get_output", on_host),
        counter.naming("forward", Runner, "run_backbone"),
        counter.naming("head", type(model), "unembed"),
        counter.naming("sampler", TokenChooser, "__call__"),
    ]
    if model.token_rule:
        patches.append(counter.naming("head", type(model.token_rule), "__call__"))
    if parts.mtp_head:
        patches.append(counter.naming("MTP head", TokenChooser, "complete_frames"))
        # A fake tensor does not remember which cache it is the handle of. Without values, any of that shape will do.
        cache = new_mtp_cache(runner.context)
        patches.append(mock.patch("omnirun.models.layers.decoder.int", return_value=id(cache), create=True))
    if parts.audio_streamer:
        patches.append(counter.naming("codec", type(parts.audio_streamer), "step"))

    prompt = {"text": "Hello."} if model.speech else {"token_ids": [5, 6]}
    with _disable_current_modes():
        request = prepared(loop.input_processor, Request(**prompt, max_tokens=2 * _STEPS, ignore_eos=True))
    with contextlib.ExitStack() as stack:
        for context in *patches, counter:
            stack.enter_context(context)
        loop.add(Submission(request=request, deliver=lambda chunk: None, streams=True))
        for _ in range(_STEPS):
            counter.units.clear()
            loop.step()
    assert loop.has_work, "the request ended early"
    return counter.units


def print_table(units):
    frame = {unit: counts for unit, counts in units.items() if unit != "codec"}
    rows = {**frame, "a frame": sum(frame.values(), Counter()), "codec, a chunk": units["codec"]}
    print(f"{'':16}" + "".join(f"{kind:>10}" for kind in (*KINDS, "total")))
    for unit, counts in rows.items():
        print(f"{unit:16}" + "".join(f"{counts[kind]:10}" for kind in KINDS) + f"{counts.total():10}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cubins", action="store_true", help="also compile Inductor's kernels, which is slower")
    parser.add_argument("--json", action="store_true", help="print the counts and the generated code as JSON")
    parser.add_argument("overrides", nargs="+")
    options = parser.parse_args()
    with offline_engine(options.overrides, options.cubins) as (assembly, builds):
        units = count_step(assembly.loop)
    if options.json:
        print(json.dumps({"launches": units, "code": [(build.function.__name__, build.code) for build in builds]}))
    else:
        print_table(units)


if __name__ == "__main__":
    main()
