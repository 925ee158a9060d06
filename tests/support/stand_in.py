"""A Triton driver for machines with no GPU. Compilation is real; its launcher checks its arguments and interprets."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from topsc.runtime.host import private_triton
from topsc.runtime.launch import kernels


@dataclass
class Launched:
    name: str
    grid: tuple
    device: int
    stream: int
    types: list
    arguments: tuple
    hooks: tuple


class StandInDriver:
    """It has two devices. With `values=False` it runs nothing, which leaves only the host's work."""

    def __init__(self, target=None, processors=132, values=True):
        self.target = target or GPUTarget("cuda", 90, 32)
        self.values = values
        self.device = 0
        self.streams = {0: 100, 1: 200}
        self.modules = []  # (kernel name, device), in the order of loading
        self.launches = []
        self.utils = SimpleNamespace(
            load_binary=self._load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024, "multiprocessor_count": processors},
        )

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device

    def get_current_stream(self, device):
        return self.streams[device]

    def get_current_target(self):
        return self.target

    def _load_binary(self, name, binary, shared, device):
        assert binary[:4] == b"\x7fELF"
        self.modules.append((name, device))
        return None, len(self.modules), 32, 0, 1024

    def launcher_cls(self, source, metadata):
        types = list(source.signature.values())
        if not self.values:
            return lambda *arguments: None

        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            name, device = self.modules[function - 1]
            assert device == self.device, "a binary runs only on the device that loaded it"
            assert 0 < x < 2**31 and y == z == 1
            for index, (kind, value) in enumerate(zip(types, arguments, strict=True)):
                _check(kind, value, dict(source.attrs.get((index,), ())), source.constants.get((index,)))
            self.launches.append(Launched(name, (x, y, z), device, stream, types, arguments, (enter_hook, exit_hook)))
            if enter_hook is not None:
                enter_hook(launch_metadata)
            with kernels.language_lock:
                private_triton.interpret(source.fn, types, x, arguments)

        return launch


def _check(kind, value, promises, constant):
    if kind == "constexpr":
        assert value == constant
    elif kind in ("fp32", "fp64"):
        assert type(value) is float
    else:
        assert type(value) is int
        assert kind != "i32" or -(2**31) <= value < 2**31
        assert value % promises.get("tt.divisibility", 1) == 0


@contextmanager
def stand_in(**options):
    """Makes a new stand-in Triton's active driver."""
    drivers = triton.runtime.driver
    previous, driver = drivers._active, StandInDriver(**options)
    drivers.set_active(driver)
    try:
        yield driver
    finally:
        drivers.set_active(previous)
