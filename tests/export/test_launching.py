"""Exported kernels compile for sm_90 and launch through Triton's own JIT, here on a stand-in driver."""

import pytest
import torch
from cases import CASES, CONSTANTS, file_of, op_of, tensors
from irregular_ops import IRREGULAR
from stand_in import stand_in
from standalone import agree, export, leaf, load, spaced, without_gaps, words_for
from torch.utils._pytree import tree_map_only

import topsc
from topsc.codegen import planner

QUICK = {"swiglu", "add_rms_norm"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.fixture
def launching(tmp_path, monkeypatch):
    """Exports a spec, and gives the module with the driver that runs it."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    def prepared(spec, *words):
        kernels, plain = load(export(tmp_path, spec, *words)), driver.launcher_cls

        def launcher(source, metadata):
            launch = plain(source, metadata)

            def with_addresses(*arguments):
                with monkeypatch.context() as patch:
                    patch.setattr(kernels, "_assert", vars(kernels).get("_interpreted_assert"), raising=False)
                    launch(*(each.data_ptr() if torch.is_tensor(each) else each for each in arguments))

            return with_addresses

        driver.launcher_cls = launcher
        return kernels, driver

    with stand_in() as driver:
        yield prepared


def test_tuned_kernels_are_compiled_once_for_all_calls_that_keep_their_guards(launching, tmp_path):
    kernels, driver = launching("op gate(x: [N, D], y: [N, D], k: float) { return relu(x) * y * k }", "N=3", "D=24")
    for rows, k in ((3, 2.0), (1, 1), (16, 0.5)):
        agree(kernels.gate, lambda x, y, k: x.relu() * y * k, leaf(rows, 24), leaf(rows, 24), k)
    assert sorted(path.stem for path in tmp_path.glob("cache/*/*.cubin")) == ["gate_backward", "gate_forward"]
    assert len(driver.launches) == 6


def test_general_kernels_take_the_sizes_and_strides_that_triton_treats_apart(launching):
    """It makes a constant of a 1, and trusts a multiple of 16."""
    kernels, driver = launching("op scaled(x: [N, D], w: [D]) { return softmax(x * w) }")
    for x in (leaf(1, 1), spaced(leaf(16, 3)), torch.randn(17)[1:].expand(2, 16).requires_grad_()):
        agree(kernels.scaled, lambda x, w: (x * w).softmax(-1), x, leaf(x.shape[1]))
    assert all("general" in launch.name for launch in driver.launches)


def test_the_module_gives_the_runtimes_bits_with_dropout_and_take_in_bf16(launching):
    spec = "op embed(table: [V, D], index: i64[N], w: [D]) { return dropout(take(table, index), 0.3) * w }"
    kernels, _ = launching(spec, "V=5", "N=4", "D=16")
    table, w, cotangent = (leaf(*shape, dtype=torch.bfloat16) for shape in ((5, 16), (16,), (4, 16)))
    outcomes = []
    for op in (kernels.embed, topsc.loads(spec).embed):
        torch.manual_seed(7)
        with topsc.backend("interpret"):
            result = op(table, torch.tensor([4, 0, -2, 1]), w)
        outcomes.append([result, *torch.autograd.grad(result, [table, w], cotangent)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_table_of_misaligned_tensors_goes_to_the_general_kernel(launching):
    kernels, driver = launching("op join(xs: list[N, D]) { return concat(xs, axis=1) }", "xs=20", "N=2", "D=8")
    for start in (0, 1):
        xs = [torch.randn(17)[start:][:16].view(2, 8) for _ in range(20)]
        assert torch.equal(kernels.join(xs), torch.cat(xs, 1))
    assert [launch.name for launch in driver.launches] == ["join_forward", "join_forward_general"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton finds a driver")
def test_cpu_tensors_without_the_interpreter_get_a_hint(tmp_path):
    kernels = load(export(tmp_path, "op f(x: [N]) { return -x }"))
    with pytest.raises(RuntimeError) as caught:
        kernels.f(torch.ones(3))
    assert "TRITON_INTERPRET=1" in caught.value.__notes__[0]


def narrow_accesses(ptx):
    accesses = [line for line in ptx.splitlines() if "ld.global" in line or "st.global" in line]
    return sum(not any(wide in line for wide in (".v4.b32", ".v2.b64", ".v8.b16")) for line in accesses)


@pytest.mark.parametrize("name", NAMES)
def test_tuned_kernels_compile_with_the_runtimes_wide_accesses_and_general_ones_compile(name, tmp_path, monkeypatch):
    def compile_only(kernel, programs, device, *arguments, **options):
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.dtype, arguments)
        if programs:
            compiled.append(
                (kernel.__name__, kernel.warmup(*arguments, grid=(1,), enable_fp_fusion=False, **options).asm["ptx"])
            )

    def both_passes(arguments):
        compiled.clear()
        results = [result for result in tensors(getattr(kernels, name)(**arguments)) if result.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])

    def with_gaps(tensor):
        strides = [2 * stride for stride in tensor.stride()]
        empty = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
        return empty.requires_grad_(tensor.is_floating_point())

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    case, compiled = CASES[name], []
    arguments = without_gaps(case.arguments(case.full, torch.bfloat16, "meta"))
    kernels = load(export(tmp_path, file_of(name), name, *words_for(arguments, CONSTANTS)))
    kernels._launch = compile_only
    report = op_of(name).inspect(**arguments)
    with stand_in(values=False):
        both_passes(arguments)
        for (kernel, ptx), launch in zip(compiled, (*report.forward, *report.backward), strict=True):
            assert "general" not in kernel
            assert ".target sm_90" in ptx
            assert narrow_accesses(ptx) <= narrow_accesses(launch.ptx), kernel
        both_passes(tree_map_only(torch.Tensor, with_gaps, arguments))
        assert "general" in compiled[0][0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES | IRREGULAR]
)
def test_a_workload_at_its_production_sizes_has_the_launches_and_bytes_of_the_loaded_op(name, tmp_path, monkeypatch):
    def planning(graph, facts, target, *rest, plan=planner.plan):
        made = plan(graph, facts, target, *rest)
        if not facts.general and target != target.portable():
            costs.extend(launch.cost(facts.values) for launch in made.launches)
        return made

    case, costs, launched = (CASES | IRREGULAR)[name], [], []
    arguments = without_gaps(case.arguments(case.full, torch.bfloat16, "meta"))
    report = op_of(name).inspect(**arguments)
    constants = [key for key, value in arguments.items() if not any(x.requires_grad for x in tensors(value))]
    monkeypatch.setattr(planner, "plan", planning)
    kernels = load(export(tmp_path, file_of(name), name, *words_for(arguments, constants)))
    kernels._launch = lambda kernel, programs, *rest, **options: programs and launched.append(kernel.__name__)
    if results := [result for result in tensors(getattr(kernels, name)(**arguments)) if result.requires_grad]:
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])

    loaded = [*report.forward, *report.backward]
    assert len(launched) == len(loaded) and not any("general" in each or "any_chip" in each for each in launched), (
        launched
    )
    ours, theirs = (sum(each.bytes_read + each.bytes_written for each in side) for side in (costs, loaded))
    assert ours == theirs


@pytest.mark.parametrize(("is_own", "dtype", "kib"), [(False, torch.bfloat16, 64), (True, torch.float32, 227)])
def test_a_module_asks_no_more_of_a_chip_than_it_has(tmp_path, monkeypatch, is_own, dtype, kib):
    def compile_only(kernel, programs, device, *arguments, **options):
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.dtype, arguments)
        compiled.append(kernel.warmup(*arguments, grid=(1,), **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    spec, compiled = "op f(x: [N, D], w: [D], y: [N, V]) { return rms_norm(x) * w, softmax(y) }", []
    kernels = load(export(tmp_path, spec, "N=8192", "D=4096", "V=131072"))
    kernels._launch, kernels._is_chip = compile_only, lambda device, arch: is_own
    shapes = (8192, 4096), (4096,), (8192, 131072)
    with stand_in(values=False):
        results = kernels.f(*(torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes))
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])
    assert any("cp.async" in kernel.asm["ptx"] for kernel in compiled)
    assert all(kernel.metadata.num_warps <= 16 and kernel.metadata.shared <= kib << 10 for kernel in compiled)
