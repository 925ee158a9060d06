"""Every workload, exported, against PyTorch: at the sizes that it is tuned for, at others, and with odd strides."""

from pathlib import Path

import pytest
import torch
from cases import CASES, CONSTANTS, file_of, op_of, tensors
from stand_in import stand_in
from standalone import Standalone, export, lint, load
from torch.utils._pytree import tree_map_only

QUICK = {"concat2", "swiglu", "add_rms_norm", "rope_positions", "split_sizes", "channel_shuffle"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.fixture(scope="module")
def standalone():
    runner = Standalone()
    yield runner
    runner.close()


def words_for(name, arguments):
    """The command line that tunes for exactly this call."""
    words = [name]
    for parameter, value in arguments.items():
        items = tensors(value)
        if items:
            words.append(f"{parameter}={','.join('x'.join(map(str, item.shape)) for item in items)}")
            order = sorted(range(items[0].ndim), key=lambda axis: -items[0].stride(axis))
            words += ["--order", f"{parameter}={','.join(map(str, order))}"] * (order != sorted(order))
            words += ["--no-grad", parameter] * (parameter in CONSTANTS)
        else:
            words.append(f"{parameter}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return words


def lengths(arguments):
    return [value if name == "order" else len(value) for name, value in arguments.items() if isinstance(value, list)]


@pytest.mark.parametrize("name", NAMES)
def test_an_exported_workload_agrees_with_pytorch(name, tmp_path, standalone):
    def check(kernels, name):
        from cases import CASES, tensors
        from standalone import agree, spaced

        case, op = CASES[name], getattr(kernels, name)
        for dtype in (torch.float32, torch.bfloat16):
            arguments = case.arguments(case.small, dtype)
            results = agree(op, case.reference, **arguments)
            assert {result.dtype for result in tensors(results)} == {dtype}
        assert "general" not in kernels.launched[0]
        kernels.launched.clear()
        odd = torch.utils._pytree.tree_map_only(torch.Tensor, spaced, case.arguments(case.small, torch.float32))
        for tensor in tensors(odd):
            tensor.requires_grad_(tensor.is_floating_point())
        agree(op, case.reference, **odd)
        if len(tensors(results)) > 1:
            agree(op, case.reference, used=[1], **odd)

    case = CASES[name]
    path = export(tmp_path, file_of(name), *words_for(name, case.arguments(case.small, torch.float32)))
    lint(path, "--config", Path(__file__).parents[2] / "pyproject.toml")
    standalone(path, check, name)


@pytest.mark.parametrize("name", NAMES)
def test_a_workload_tuned_for_production_sizes_serves_small_ones(name, tmp_path, standalone):
    def check(kernels, name):
        from cases import CASES
        from standalone import agree

        case = CASES[name]
        agree(getattr(kernels, name), case.reference, **case.arguments(case.small, torch.float16))

    case = CASES[name]
    small, full = (case.arguments(sizes, torch.float32, "meta") for sizes in (case.small, case.full))
    if lengths(small) != lengths(full):
        pytest.skip("its lists have other lengths in production")
    standalone(export(tmp_path, file_of(name), *words_for(name, full)), check, name)


@pytest.mark.parametrize("name", NAMES)
def test_tuned_kernels_compile_with_the_runtimes_wide_accesses_and_general_ones_compile(name, tmp_path, monkeypatch):
    def widths(ptx):
        accesses = [line for line in ptx.splitlines() if "ld.global" in line or "st.global" in line]
        return sum(any(wide in line for wide in (".v4.b32", ".v2.b64", ".v8.b16")) for line in accesses), len(accesses)

    def compile_only(kernel, programs, device, *arguments, **options):
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.dtype, arguments)
        compiled.append((kernel.__name__, kernel.warmup(*arguments, grid=(1,), **options).asm["ptx"]))

    def both_passes(arguments):
        compiled.clear()
        results = [result for result in tensors(getattr(kernels, name)(**arguments)) if result.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    case, compiled = CASES[name], []
    arguments = case.arguments(case.full, torch.bfloat16, "meta")
    kernels = load(export(tmp_path, file_of(name), *words_for(name, arguments)))
    kernels._launch = compile_only
    report = op_of(name).inspect(**arguments)
    expected = [widths(launch.ptx) for launch in (*report.forward, *report.backward)]
    with stand_in(values=False):
        both_passes(arguments)
        assert not any("general" in kernel for kernel, _ in compiled)
        assert len(compiled) == len(expected)
        for (_, ptx), (wide, count) in zip(compiled, expected, strict=True):
            assert widths(ptx)[1] - widths(ptx)[0] <= count - wide
        assert widths(compiled[0][1])[0]

        def with_gaps(tensor):
            strides = [2 * stride + 1 for stride in tensor.stride()]
            empty = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
            return empty.requires_grad_(tensor.is_floating_point())

        both_passes(tree_map_only(torch.Tensor, with_gaps, arguments))
        assert "general" in compiled[0][0]
