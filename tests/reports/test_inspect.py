"""`op.inspect`: the launches of a call that is never made."""

import pytest
import torch

import topsc

ops = topsc.loads("""
op swiglu(x: [N, 2*H]) { gate, up = split(x, axis=-1); return silu(gate) * up }
op norm(x: [N, D]) { return rms_norm(x) }
op join(a: [N, _], b: [N, _]) { return concat([a, b], axis=1) }
""")


def meta(*shape, grad=True):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=grad)


def test_it_counts_the_bytes_of_both_passes():
    report, half = ops.swiglu.inspect(meta(4096, 2048)), 4096 * 1024 * 2
    (forward,), (backward,) = report.forward, report.backward
    assert (forward.bytes_read, forward.bytes_written) == (2 * half, half)
    assert (backward.bytes_read, backward.bytes_written, report.saved_bytes) == (3 * half, 2 * half, 0)
    assert backward.flops > forward.flops >= 2 * 4096 * 1024
    assert f"def {forward.name}(" in forward.source and f"{half:,}" in str(report)


def test_statistics_count_as_saved_only_in_training():
    assert ops.norm.inspect(meta(512, 4096)).saved_bytes == 512 * 4
    report = ops.norm.inspect(meta(512, 4096, grad=False))
    assert (report.saved_bytes, report.backward, report.backward_pass) == (0, [], None)


def test_views_and_empty_results_take_no_launch():
    report = ops.join.inspect(meta(8, 3), meta(8, 5))
    assert (len(report.forward), report.backward, len(report.backward_pass.graph.outputs)) == (1, [], 2)
    assert ops.join.inspect(meta(0, 3), meta(0, 3)).forward == []


def test_it_shows_the_launches_that_a_call_makes(driver):
    x = torch.randn(6, 600, requires_grad=True)
    result = ops.norm(x)
    result.backward(torch.ones_like(result))
    report = ops.norm.inspect(x)
    assert [(step.name, step.grid[0]) for step in report.forward + report.backward] == [
        (launch.name, launch.grid[0]) for launch in driver.launches
    ]


def test_it_compiles_on_demand_for_the_chip_asked_for():
    (launch,) = ops.swiglu.inspect(meta(4096, 2048), arch="sm_80").forward
    assert ".target sm_80" in launch.ptx and "tt.load" in launch.asm["ttir"] and "LDG.E.128" in launch.sass
    assert 0 < launch.registers <= 255 and launch.spills == 0
    (launch,) = ops.swiglu.inspect(meta(4096, 2048), arch="gfx942").forward
    assert "s_endpgm" in launch.sass and not hasattr(launch, "ptx")
    with pytest.raises(ValueError, match="sm_90"):
        ops.swiglu.inspect(meta(4, 4), arch="h100")


def test_it_plans_for_out():
    (launch,) = ops.swiglu.inspect(meta(4, 8, grad=False), out=meta(4, 8, grad=False)[:, ::2]).forward
    assert launch.bytes_written == 4 * 4 * 2
