"""The workloads that write in place, quantise, scan or have ragged rows: right, at the floor, and wide."""

import pytest
import torch
from cases import op_of
from irregular_ops import IRREGULAR
from standalone import assert_like_its_reference

from topsc.bench.reference import as_pytorch
from topsc.reports.widths import accesses

each_workload = pytest.mark.parametrize("name", IRREGULAR)


@each_workload
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_changes_and_gradients_match_float64(name, dtype, each_backend):
    assert_like_its_reference(op_of(name), IRREGULAR[name], IRREGULAR[name].small, dtype)


@each_workload
def test_compiled_kernels_match_float64_at_sizes_that_vectorise(name, compiled):
    assert_like_its_reference(op_of(name), IRREGULAR[name], IRREGULAR[name].medium, torch.bfloat16)


@each_workload
def test_its_graph_as_pytorch_is_a_fair_peer(name):
    case = IRREGULAR[name]
    peer = as_pytorch(op_of(name), [*case.arguments(case.small, torch.float32, "meta").values()])
    assert_like_its_reference(peer, case, case.small, torch.float32)


@each_workload
def test_launches_and_bytes_are_within_the_limits_and_accesses_are_wide(name):
    case = IRREGULAR[name]
    report = op_of(name).inspect(**case.arguments(case.full, torch.bfloat16, "meta"), arch="sm_90")
    limits = zip(case.floors(case.full, torch.bfloat16), case.traffic, case.launches, strict=True)
    for launches, (floor, traffic, count) in zip((report.forward, report.backward), limits, strict=True):
        moved = [launch.bytes_read + launch.bytes_written for launch in launches]
        assert len(launches) <= count and sum(moved) <= traffic * floor
        for launch in (launch for launch, size in zip(launches, moved, strict=True) if size > 0.1 * floor):
            assert {access.width for access in accesses(launch.plan, launch.asm) if access.large} == {16}
            assert launch.spills == 0
