"""The verifier refuses a planted fault for each of its rules. Every other test has its schedules verified."""

from dataclasses import replace

import pytest
import torch

import topsc
from topsc.codegen.analysis.verify import RULES, BadSchedule, verify
from topsc.codegen.lower.indices import index_of
from topsc.codegen.schedule.ir import Alignment

OPS = topsc.loads("""
op norm(x: [N, D], w: [D], b: [D]) { return layer_norm(x) * w + b }
op join(a: [N, D], b: [N, D]) { return concat([a, exp(b)], axis=0) }
op rows(x: [N, D], ids: i64[M]) { return take(x, ids) }
""")


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


PASSES = {
    "norm": lambda: OPS.norm.inspect(meta(4000, 1000), meta(1000), meta(1000)).forward_pass,
    "norm's backward": lambda: OPS.norm.inspect(meta(4000, 1000), meta(1000), meta(1000)).backward_pass,
    "a huge norm": lambda: OPS.norm.inspect(meta(2**22, 1000), meta(1000), meta(1000)).forward_pass,
    "join": lambda: OPS.join.inspect(meta(5, 8), meta(5, 8)).forward_pass,
    "a narrow table's": lambda: (
        OPS.rows.inspect(meta(9, 8, dtype=torch.half), meta(4, dtype=torch.int64)).backward_pass
    ),
    "a table's gradient": lambda: OPS.rows.inspect(meta(9, 8), meta(4, dtype=torch.int64)).backward_pass,
}


def in_groups(change):
    def changed(schedule):
        first, *others = schedule.steps
        return replace(schedule, steps=(replace(first, groups=change(first.groups)), *others))

    return changed


def in_group(change):
    return in_groups(lambda groups: (replace(groups[0], **change(groups[0])), *groups[1:]))


def in_tiling(change):
    return in_group(lambda group: {"tiling": replace(group.tiling, **change(group.tiling))})


def backwards(schedule):
    return replace(schedule, steps=schedule.steps[::-1])


def members_backwards(group):
    return {"uses": tuple(replace(use, members=use.members[::-1]) for use in group.uses)}


def a_row_further(group):
    (use,) = group.uses
    (member,) = use.members
    row, *rest = member.piece.place
    assert row.terms == index_of(member.piece.axes[0]).terms
    return {"uses": (replace(use, members=(replace(member, piece=replace(member.piece, place=(row + 1, *rest))),)),)}


def one_slice(group):
    return {"slices": dict.fromkeys(group.slices, next(iter(group.slices.values())))}


def one_stage(tiling):
    return {"body": replace(tiling.body, tasks=tuple(replace(task, stage=0) for task in tiling.body.tasks))}


def all_wide(group):
    return {"alignment": Alignment({dim.extent: 16 for dim in group.body.dims})}


FAULTS = [
    ("loads follow their stores, but partials is read first", "norm's backward", backwards),
    ("loads follow their stores, but nothing has made", "norm", in_group(members_backwards)),
    ("stores cover each tensor once, but 40 elements", "join", in_groups(lambda groups: groups[1:])),
    ("stores cover each tensor once, but some elements", "join", in_group(a_row_further)),
    ("atomic adds follow their zeros", "a table's gradient", backwards),
    ("atomic adds follow their zeros, but d_x_2", "a narrow table's", lambda s: replace(s, steps=s.steps[1:])),
    ("partial results lie apart", "norm's backward", in_group(one_slice)),
    ("blocks suit their dims, but .* not fit", "norm", in_tiling(lambda t: {"blocks": dict.fromkeys(t.blocks, 1)})),
    ("blocks suit their dims, but .* a mask", "norm", in_tiling(lambda t: {"unmasked": frozenset(t.blocks)})),
    ("alignment is true", "norm", in_group(all_wide)),
    ("totals come from earlier stages", "norm", in_tiling(one_stage)),
    ("offsets fit their integers", "a huge norm", lambda schedule: replace(schedule, wide=False)),
]


@pytest.mark.parametrize(("message", "name", "plant"), FAULTS, ids=[message for message, *_ in FAULTS])
def test_a_planted_fault_is_refused(message, name, plant):
    found = PASSES[name]()
    verify(found.plan.schedule, found.values)
    with pytest.raises(BadSchedule, match=message):
        verify(plant(found.plan.schedule), found.values)


def test_each_rule_has_a_planted_fault():
    assert {message.partition(",")[0].replace(" ", "_") for message, *_ in FAULTS} == {rule.__name__ for rule in RULES}
