"""Measures how compile time and memory grow with an op, and what a refusal costs: python benchmarks/scaling.py

Each figure comes from a process of its own, forked after the imports. Times are CPU seconds, and memory is what that
process's peak grew by. No GPU is needed.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import topsc

Program = tuple[str, list[Any]]
"""The text of an op `f`, and its arguments: a tuple stands for a tensor of that shape."""

_STEPS = ("x * w + {i}", "tanh(x) - w", "x * sigmoid(x)", "where(x > 0, x, x * 0.{i})")


def _op(parameters: str, lines: list[str], result: str = "x") -> str:
    return "\n    ".join([f"op f({parameters}) {{", *lines, f"return {result}"]) + "\n}\n"


def _on_rows(lines: list[str]) -> Program:
    return _op("x: [N, D], w: [D]", lines), [(64, 256), (256,)]


def _on_axes(lines: list[str], extent: int) -> Program:
    return _op(f"x: [{', '.join(f'N{axis}' for axis in range(len(lines)))}]", lines), [(extent,) * len(lines)]


def chain(n: int) -> Program:
    return _on_rows([f"x = {_STEPS[i % len(_STEPS)].format(i=i)}" for i in range(n)])


def reuse(n: int) -> Program:
    return _on_rows(["x = sin(x) * x + cos(x) * w"] * n)


def shifted_reuse(n: int) -> Program:
    return _on_rows(["x = tanh(x) + roll(x, 1, 1)"] * n)


def norms(n: int) -> Program:
    return _on_rows(["x = x + rms_norm(x) * w"] * n)


def rolls(n: int) -> Program:
    return _on_axes([f"x = roll(x, 1, {axis})" for axis in range(n)], 3)


def concats(n: int) -> Program:
    return _on_axes([f"x = concat([x, x * {axis + 2}], {axis})" for axis in range(n)], 2)


def stacked_concats(n: int) -> Program:
    return _on_rows(["x = concat([x[:, 1:], tanh(x[:, :1])], 1)"] * n)


def inputs(n: int) -> Program:
    return _op("xs: list[B, _]", [], "concat(xs, 1) * 2"), [[(4, 1 + i % 5) for i in range(n)]]


def results(n: int) -> Program:
    sizes = [1 + i % 5 for i in range(n)]
    return _op("x: [B, D], sizes: ints", [], "split(x * 2, sizes, 1)"), [(4, sum(sizes)), sizes]


GROWING: dict[str, tuple[Callable[[int], Program], tuple[int, ...]]] = {
    "statements in a chain": (chain, (100, 1000)),
    "levels that each use the last three times": (reuse, (6, 60)),
    "levels that each use the last, and a roll of it": (shifted_reuse, (6, 60)),
    "stacked norms": (norms, (6, 60)),
    "rolls on different axes": (rolls, (3, 6, 12)),
    "concats on different axes": (concats, (3, 6, 12)),
    "stacked concats on one axis": (stacked_concats, (4, 40)),
    "inputs of a concat": (inputs, (20, 200, 2000)),
    "results of a split": (results, (20, 200, 2000)),
}


def _returning(expression: str) -> str:
    return _op("x: [N]", [], expression)


def _doubling(first: str, step: str, result: str) -> str:
    return _op("x: [N]", [f"a = {first}", *[f"a = {step}"] * 40], result)


TOO_LARGE = {
    "a file of 3 MB": "# padding\n" * 300_000,
    "100,000 statements": _op("x: [N]", ["x = -x"] * 100_000),
    "100,000 nested brackets": _returning("(" * 100_000 + "x" + ")" * 100_000),
    "a list of 700,000 names": _returning(f"[{'x,' * 700_000}]"),
    "5,000 minus signs": _returning("-" * 5_000 + "x"),
    "range(10**9)": _returning("[x for i in range(10**9)]"),
    "10**10**10": _returning("x * 10**10**10"),
    "a million turns of two loops": _returning("[[x + i for i in range(999)] for j in range(999)]"),
    "ops that double forty times": "op f0(x: [N]) { return -x }\n"
    + "".join(f"op f{i + 1}(x: [N]) {{ return f{i}(f{i}(x)) }}\n" for i in range(40)),
    "a list that doubles forty times": _doubling("[x]", "a + a", "concat(a)"),
    "a concat that doubles forty times": _doubling("x", "concat([a, a])", "a"),
    "a size that is squared forty times": _doubling("N + 1", "a * a", "arange(a)"),
    "a rank of 40": _doubling("x", "a[None]", "a"),
}

AT_THE_LIMIT = {
    "tensors all the way to the limit on expressions": _op(
        "x: [N]", [f"a = [x * {k}.5 + i for i in range(500)]" for k in range(100)]
    ),
    "calls all the way to that limit": _op("x: [..., D]", ["x = layer_norm(x)"] * 5_000),
    "a list of 99,000 names": _returning(f"[{'x,' * 99_000}]"),
}
"""Specs that show to be too large only when nearly all the work that the limits allow has been done."""


def on_meta(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return torch.empty(argument, device="meta", requires_grad=True)
    return [on_meta(item) for item in argument] if isinstance(argument, list) else argument


def launches_of(program: Program) -> list[Any]:
    """The launches of both passes."""
    text, arguments = program
    report = topsc.loads(text).f.inspect(*on_meta(arguments))
    return [*report.forward, *report.backward]


def _cost(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """What the work gives, its CPU seconds with those of the assembler, and the megabytes that it adds to the peak."""
    start, peak = sum(os.times()[2:4]) + time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    outcome = work()
    seconds = sum(os.times()[2:4]) + time.process_time() - start
    return outcome, seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024


def _growth_row(name: str, n: int, with_triton: bool) -> str:
    launches, seconds, megabytes = _cost(lambda: launches_of(GROWING[name][0](n)))
    lines = sum(launch.source.count("\n") for launch in launches)
    triton = f"{_cost(lambda: [launch.ptx for launch in launches])[1]:.1f}" if with_triton else ""
    return f"| {name} | {n:,} | {seconds:.2f} | {megabytes:.0f} | {len(launches)} | {lines:,} | {triton} |"


def refusal(text: str) -> topsc.SpecError:
    try:
        topsc.loads(text)
    except topsc.SpecError as error:
        return error
    raise AssertionError("the spec was not refused")


def _refusal_row(name: str) -> str:
    _, seconds, megabytes = _cost(lambda: refusal((TOO_LARGE | AT_THE_LIMIT)[name]))
    return f"| {name} | {seconds:.2f} | {megabytes:.0f} |"


def _print_apart(row: Callable[..., str], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        print(process.submit(row, *arguments).result(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="measure only the rows that have these words")
    parser.add_argument("--triton", action="store_true", help="also compile the kernels for sm_90")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TOPSC_CACHE_DIR"] = cache
        for launch in launches_of(norms(1)):  # so that no row pays for imports
            assert not options.triton or launch.ptx
        print("| op | n | topsc, s | MB | launches | lines | Triton, s |\n" + "| --- " * 7 + "|")
        for name in filter(lambda name: options.words in name, GROWING):
            for n in GROWING[name][1]:
                _print_apart(_growth_row, name, n, options.triton)
        print("\n| refused | s | MB |\n" + "| --- " * 3 + "|")
        for name in filter(lambda name: options.words in name, TOO_LARGE | AT_THE_LIMIT):
            _print_apart(_refusal_row, name)


if __name__ == "__main__":
    main()
