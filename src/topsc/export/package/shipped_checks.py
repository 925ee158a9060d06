"""Compares each op's results and gradients with stored values, which PyTorch worked out in float64.

It needs torch, triton, safetensors and pytest. It runs on a GPU if there is one, and else in Triton's interpreter.
`cases.json` describes the calls, and `references.safetensors` has their values.
"""

import functools
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import SkipTest, mock

import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1" else "cpu"
NOISE = 1e-12  # an answer this small is float64's rounding of 0
MOST_INTERPRETED = int(os.environ.get("MOST_INTERPRETED") or 2**21)  # in elements; more can take many minutes

Entry = dict[str, Any]


def pytest_generate_tests(metafunc: Any) -> None:
    cases = json.loads((HERE / "cases.json").read_text(encoding="utf-8"))
    metafunc.parametrize("case", list(cases.values()), ids=list(cases))


@functools.cache
def package() -> ModuleType:
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    path = HERE.parent / "build" / "torch-universal" / "__init__.py"
    spec = importlib.util.spec_from_file_location("package_under_test", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def references() -> dict[str, torch.Tensor]:
    return load_file(HERE / "references.safetensors")


def tensor(entry: Entry) -> torch.Tensor:
    """The stored values, repeated until they fill the shape, with the axes in their `order` in memory."""
    values, shape = references()[entry["values"]], entry["shape"]
    count = math.prod(shape)
    filled = values.repeat(math.ceil(count / max(1, len(values))))[:count].reshape(shape)
    order = entry.get("order", list(range(len(shape))))
    return torch.empty_permuted(shape, order, dtype=values.dtype, device=DEVICE).copy_(filled)


def argument(entry: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Each tensor is also noted in `tensors`."""
    if isinstance(entry, list):
        return [argument(item, f"{name}[{index}]", tensors) for index, item in enumerate(entry)]
    if not isinstance(entry, dict):
        return entry
    if "values" in entry:
        return tensors.setdefault(name, tensor(entry))
    return getattr(torch, entry["dtype"]) if "dtype" in entry else float(entry["float"])


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def check(what: str, got: torch.Tensor, entry: Entry) -> None:
    """A float's error is the norm of the difference over that of the answer; an integer's, the share that differs."""
    dtype = getattr(torch, entry["dtype"])
    assert (list(got.shape), got.dtype) == (entry["shape"], dtype), f"{what} has the wrong shape or dtype"
    mine, exact = got.detach().cpu().flatten()[:: entry["step"]], references()[entry["values"]]
    if dtype.is_floating_point:
        mine, exact, rounded = mine.double(), exact.double(), exact.to(dtype).double()
        finite = mine.isfinite() & rounded.isfinite()
        same = (mine == rounded) | (mine.isnan() & rounded.isnan())
        assert (finite | same).all(), f"{what} has NaN or infinity in other places"
        mine, exact = mine[finite], exact[finite]
        if not len(exact):
            return
        peak = float(exact.abs().max())
        error = (mine - exact).abs().max() if peak < NOISE else ((mine - exact) / peak).norm() / (exact / peak).norm()
    else:
        error = (mine != exact).sum() / max(1, len(exact))
    assert error <= entry["limit"], f"{what} is off by {float(error):.1e}, where {entry['limit']:.1e} is allowed"


def test_an_op_gives_its_stored_results_and_gradients(case: Entry) -> None:
    if DEVICE == "cpu" and case["elements"] > MOST_INTERPRETED:
        raise SkipTest(f"this is slow without a GPU; MOST_INTERPRETED={case['elements']} runs it")
    op = getattr(package(), case["op"])
    tensors: dict[str, torch.Tensor] = {}
    arguments = [argument(entry, name, tensors) for name, entry in case["arguments"].items()]
    wanted = [tensors[name].requires_grad_() for name in case["gradients"]]
    # An op with dropout draws one seed, which would differ from device to device.
    seed = torch.tensor(case["seed"] or 0, device=DEVICE)
    with torch.device(DEVICE), mock.patch("torch.randint", lambda *_, **__: seed):
        returned = leaves(op(*arguments))

    numbers = [value for value in returned if not torch.is_tensor(value)]
    torch.testing.assert_close(numbers, argument(case["numbers"], "", {}), equal_nan=True)
    results = dict(zip(case["results"], filter(torch.is_tensor, returned), strict=True))
    for name, entry in case["results"].items():
        check(f"the result {name}", results[name], entry)
    for name, entry in case["changed"].items():
        check(f"{name}, after the call,", tensors[name], entry)

    ends = {name: results[name] for name in case["cotangents"] if results[name].requires_grad}
    cotangents = [torch.empty_like(end).copy_(tensor(case["cotangents"][name])) for name, end in ends.items()]
    if ends:
        torch.autograd.backward(list(ends.values()), cotangents)
    for x, (name, entry) in zip(wanted, case["gradients"].items(), strict=True):
        check(f"the gradient of {name}", torch.zeros_like(x) if x.grad is None else x.grad, entry)
