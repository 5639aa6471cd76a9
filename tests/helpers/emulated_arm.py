"""Runs the CPU kernels for aarch64 under QEMU, where there is no torch for aarch64.

`link` makes a program of the kernels and emulated_arm.cpp, in the place of their library. As a pytest plugin, this
module then starts that program instead of loading the library, and gives each op an implementation that calls it.
"""

import ctypes
import functools
import mmap
import os
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from omnirun.kernels import native

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
MEMORY_BYTES = 1 << 30


def link(program, arguments):
    """Takes the place of `native.link`. The program is static, so QEMU needs no libraries for it."""
    program.parent.mkdir(parents=True, exist_ok=True)
    headers = Path(torch.__file__).with_name("include")
    native.run_compiler([*arguments, f"-I{headers}", Path(__file__).with_suffix(".cpp"), "-static", "-o", program])
    native.seal(program)


class Record(ctypes.Structure):
    """A tensor, as `AtenTensorOpaque` in emulated_arm.cpp describes it."""

    _fields_ = (
        ("dtype", ctypes.c_char * 32),
        ("data", ctypes.c_int64),
        ("dim", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
    )


def bytes_of(tensor):
    """All of a tensor's storage, as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Call:
    """The arguments of one call, copied into the shared memory, which the program sees at the address `base`."""

    def __init__(self, memory, base):
        self.used = 0  # in bytes
        self._memory, self._base = memory, base
        self._copies = {}  # the address of each storage's copy, by its address here, so that views stay views

    def put(self, data):
        """Copy a tensor of bytes to the start of a cache line, and return its address in the program."""
        address = self._base + self.used
        self._at(address, len(data)).copy_(data)
        self.used += -(-len(data) // 64) * 64
        return address

    def put_words(self, words):
        return self.put(bytes_of(torch.tensor(words, dtype=torch.int64)))

    def put_data(self, tensor):
        storage = tensor.untyped_storage().data_ptr()
        if storage not in self._copies:
            self._copies[storage] = self.put(bytes_of(tensor))
        return self._copies[storage] + tensor.storage_offset() * tensor.itemsize

    def box(self, value, kind):
        """The word that stands for a value of this type in a schema, on the stack of torch's stable interface."""
        match kind:
            case torch.OptionalType():
                return 0 if value is None else self.put_words([self.box(value, kind.getElementType())])
            case torch.TensorType():
                dtype = str(value.dtype).removeprefix("torch.").encode()
                record = Record(dtype, self.put_data(value), value.dim(), tuple(value.shape), value.stride())
                return self.put(torch.frombuffer(record, dtype=torch.uint8))
            case torch.FloatType():
                return struct.unpack("q", struct.pack("d", value))[0]
            case torch.IntType() | torch.BoolType():
                return int(value)
        raise NotImplementedError(f"an argument of type {kind}")

    def copy_back(self, tensor):
        own = bytes_of(tensor)
        own.copy_(self._at(self._copies[own.data_ptr()], len(own)))

    def result(self, place):
        """The tensor that an op has left at this place on its stack."""
        handle = self._at(place, 8).view(torch.int64).item()
        record = Record.from_address(self._at(handle, ctypes.sizeof(Record)).data_ptr())
        dtype = getattr(torch, record.dtype.decode())
        result = torch.empty_strided(record.sizes[: record.dim], record.strides[: record.dim], dtype=dtype)
        bytes_of(result).copy_(self._at(record.data, result.nbytes))
        return result

    def _at(self, address, size):
        return self._memory.narrow(0, address - self._base, size)


class Emulator:
    """The program under QEMU."""

    def __init__(self):
        self._library = torch.library.Library("omnirun", "IMPL")
        self._process = None

    def start(self, program):
        with open(os.memfd_create("calls"), "r+b") as file:
            file.truncate(MEMORY_BYTES)
            self._memory = torch.frombuffer(mmap.mmap(file.fileno(), MEMORY_BYTES), dtype=torch.uint8)
            command = [EMULATOR, program, str(file.fileno()), str(MEMORY_BYTES)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, pass_fds=[file.fileno()])
        self._base = int(self._read_line())
        for name in self._read_line().split():
            self._library.impl(name, functools.partial(self._run, name), "CPU")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _run(self, name, *values):
        schema = getattr(torch.ops.omnirun, name).default._schema
        arguments, num_results = schema.arguments, len(schema.returns)
        values = [*values, *(argument.default_value for argument in arguments[len(values) :])]
        call = Call(self._memory, self._base)
        sent = [
            self._relocated(x, call) if a.name == "addresses" else x for a, x in zip(arguments, values, strict=True)
        ]
        stack = call.put_words([call.box(x, argument.type) for argument, x in zip(arguments, sent, strict=True)])
        sizes = len(arguments), num_results, call.used, torch.get_num_threads()
        print(name, stack, *sizes, file=self._process.stdin, flush=True)
        if (answer := self._read_line()) != "done":
            raise RuntimeError(answer)
        for argument, value in zip(arguments, values, strict=True):
            if argument.is_write and value is not None:
                call.copy_back(value)
        results = tuple(call.result(stack + 8 * number) for number in range(num_results))
        return results[0] if num_results == 1 else results or None

    def _relocated(self, table, call):
        """Copy the weights that a table points to, and return a table of the copies. Its other numbers stay."""
        weights = {weight.data_ptr(): weight for weight in table.weights}
        return table.clone().apply_(lambda word: call.put_data(weights[word]) if word in weights else word)

    def _read_line(self):
        line = self._process.stdout.readline()
        assert line, f"the emulated program ended with status {self._process.wait()}"
        return line.strip()


@pytest.fixture(scope="session", autouse=True)
def emulated_kernels():
    emulator = Emulator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops, "load_library", emulator.start)
        patch.setattr(ctypes, "PyDLL", lambda program: SimpleNamespace(omnirun_start_workers=lambda: None))
        yield
    emulator.stop()
