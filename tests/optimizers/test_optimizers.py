"""A fused optimizer takes the steps that the plain one takes, and is the same to everything around it."""

import copy
import functools
import gc
import pickle
import random
import warnings
import weakref

import pytest
import torch
from ranks import on_ranks, placed
from stand_in import stand_in
from stand_in_cuda import StandInStreams
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.testing import assert_close

import topsc
from topsc.codegen import planner
from topsc.optimizers import batches
from topsc.optimizers.fusing import fuse_optimizer as fuse
from topsc.optimizers.methods import ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = [(5, 7), (16,), (3, 2)]
MOMENTUM = functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.5)
each_method = pytest.mark.parametrize("make", [functools.partial(AdamW, lr=0.1), MOMENTUM], ids=["AdamW", "SGD"])


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def held_by(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, seed, absent=()):
    generator = torch.Generator().manual_seed(seed)
    for index, p in enumerate(held_by(optimizer)):
        values = torch.randn(p.shape, generator=generator)
        p.grad = None if index in absent else torch.empty_like(p).copy_(values)


def assert_same(ours, plain, **tolerances):
    if not tolerances and all(p.dtype is torch.float64 for p in held_by(plain)):
        tolerances = {"rtol": 1e-12, "atol": 1e-12}
    assert_close(held_by(ours), held_by(plain), check_stride=True, equal_nan=True, **tolerances)
    mine, theirs = ours.state_dict(), plain.state_dict()
    assert_close(mine["state"], theirs["state"], check_stride=True, equal_nan=True, **tolerances)
    assert mine["param_groups"] == theirs["param_groups"]


def compare(ours, plain, steps=3, absent=lambda step: (), **tolerances):
    for step in range(steps):
        for optimizer in (ours, plain):
            give_gradients(optimizer, step, absent(step))
            optimizer.step()
        assert_same(ours, plain, **tolerances)


def pair(make, build=parameters):
    return fuse(make(build())), make(build())


@pytest.fixture
def launches():
    """Of kernels that are compiled, and do nothing."""
    made = []
    with stand_in(values=False) as driver, topsc.backend("triton"):
        driver.launcher_cls = lambda source, metadata: lambda *arguments: made.append(metadata.name)
        yield made


@pytest.fixture
def plans(monkeypatch):
    made = []
    for name in ("plan", "layouts_only"):
        own = getattr(planner, name)
        monkeypatch.setattr(planner, name, lambda *args, own=own: made.append(args[0].name) or own(*args))
    return made


OPTIONS = [
    (AdamW, {}),
    (AdamW, {"amsgrad": True, "maximize": True, "weight_decay": 0.3, "eps": 0.1, "betas": (0.8, 0.5)}),
    (AdamW, {"fused": True, "amsgrad": True, "betas": (0.0, 0.5)}),
    (AdamW, {"fused": True, "lr": torch.tensor([0.125])}),
    (Adam, {"weight_decay": 0.3, "maximize": True, "foreach": True}),
    (Adam, {"weight_decay": 0.3, "decoupled_weight_decay": True, "betas": (0.0, 0.0)}),
    (Adam, {"lr": torch.tensor(0.1).double(), "betas": (torch.tensor(0.8).double(), torch.tensor([0.9]).double())}),
    (SGD, {}),
    (SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2, "maximize": True}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": torch.tensor(0.25)}),
    (SGD, {"momentum": 0.9, "dampening": 0.3, "fused": True, "lr": torch.tensor(0.125)}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("kind", "options"), OPTIONS, ids=["-".join([k.__name__, *given]) for k, given in OPTIONS])
def test_each_option_gives_pytorchs_steps(kind, options, dtype, each_backend):
    compare(*pair(lambda ps: kind(ps, **{"lr": 0.1} | options), lambda: parameters(dtype=dtype)))


def unusual():
    flat, (image, transposed) = torch.arange(60.0).sin(), parameters([(2, 4, 3, 3), (4, 5)])
    views = [flat[1:8], flat[8:20].view(3, 4), flat[20:40:2], flat[21:40:2]]
    others = [image.to(memory_format=torch.channels_last), transposed.T, *parameters([(), (0, 3), (1,)])]
    return [nn.Parameter(tensor.detach()) for tensor in (*views, *others)]


@each_method
def test_parameters_may_have_any_layout(make, each_backend):
    compare(*pair(make, unusual))


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kind", [AdamW, pytest.param(MOMENTUM, marks=pytest.mark.slow)])
def test_compiled_kernels_follow_groups_and_counts_that_differ(kind, fused, compiled):
    def make(ps, fused=None):
        return kind([{"params": ps[:9], "lr": 0.1}, {"params": ps[9:], "weight_decay": 0.5}], fused=fused)

    shapes = [(64, 33), (), *[(48,)] * 17]
    ours, plain = fuse(make(parameters(shapes), fused)), make(parameters(shapes))
    give_gradients(plain, 9, absent=range(0, 19, 2))
    plain.step()
    ours.load_state_dict(copy.deepcopy(plain.state_dict()) | {"param_groups": ours.state_dict()["param_groups"]})
    for mine, theirs in zip(held_by(ours), held_by(plain), strict=True):
        mine.data.copy_(theirs)
    for step in range(2):
        for optimizer in (ours, plain):
            give_gradients(optimizer, step)
            optimizer.step()
    assert_close((held_by(ours), ours.state_dict()["state"]), (held_by(plain), plain.state_dict()["state"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_method
def test_narrow_floats_are_rounded_once(make, dtype, each_backend):
    ours, wide = fuse(make(parameters(dtype=dtype))), make(parameters())
    for step in range(3):
        give_gradients(ours, step)
        for mine, theirs in zip(held_by(ours), held_by(wide), strict=True):
            theirs.data, theirs.grad = mine.detach().float(), mine.grad.float()
        wide.load_state_dict(copy.deepcopy(ours.state_dict()))
        ours.step(), wide.step()
        got, want = ((held_by(optimizer), optimizer.state_dict()["state"]) for optimizer in (ours, wide))
        assert_close(got, want, check_dtype=False, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-6)
    assert all(value.dtype is dtype for state in ours.state.values() for value in state.values() if value.ndim)


@pytest.mark.parametrize("fused", [None, True])
def test_groups_dtypes_and_counts_share_a_launch(fused, launches):
    groups = [
        {"params": parameters([(8, 4), ()]), "lr": 0.1, "maximize": True},
        {"params": parameters([(8,)], torch.bfloat16), "weight_decay": 0.1, "decoupled_weight_decay": True},
        {"params": parameters([(8,)]), "weight_decay": 0.1, "betas": (0.5, 0.5)},
    ]
    optimizer = fuse(Adam(groups, fused=fused))
    give_gradients(optimizer, 0)
    optimizer.step()
    assert launches == ["adam", "count"][: 2 if fused else 1]


def test_each_element_is_read_and_written_once():
    shapes = [(512, 1024), (4096,), (64, 64, 3, 3)] * 6
    lists = [[torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes] for _ in range(4)]
    options, size = torch.empty(18, 9, device="meta"), sum(tensor.nbytes for tensor in lists[0])
    (launch,) = ops().adam.inspect(*lists, options).forward
    assert launch.bytes_written == 3 * size and 0 < launch.bytes_read - 4 * size < 18 * 128


@each_method
def test_new_rates_and_counts_plan_nothing(make, plans, interpreted):
    ours, plain = pair(make)
    for step in range(4):
        plans.clear()
        ours.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 * step
        ours.param_groups[0]["weight_decay"] = plain.param_groups[0]["weight_decay"] = 0.1 * step
        compare(ours, plain, 1)
        assert not (step and plans)


@pytest.mark.parametrize("make", [AdamW, functools.partial(AdamW, fused=True), MOMENTUM])
def test_parameters_may_lack_gradients_and_join_later(make):
    ours, plain = pair(make)
    compare(ours, plain, 4, absent=lambda step: [(0, 1, 2), (0,), (1,), ()][step])
    for optimizer in (ours, plain):
        optimizer.add_param_group({"params": parameters([(4,)], torch.float64), "lr": 0.5, "amsgrad": True})
    compare(ours, plain)


def test_a_set_of_gradients_that_keeps_changing_is_not_planned_each_time(monkeypatch):
    ours, plain = pair(functools.partial(AdamW, lr=0.1), lambda: parameters([(4, 2), (3,)] * 4))
    calls, update_all = [], batches.update_all

    def noted(method, updates, device):
        calls.append(tuple(update.parameter.shape for update in updates))
        return update_all(method, updates, device)

    monkeypatch.setattr(batches, "update_all", noted)
    monkeypatch.setattr(batches, "PATIENCE", 3)
    compare(ours, plain, 30, absent=lambda step: random.Random(step).sample(range(8), 1 + step % 5))
    assert len(set(calls)) <= batches.FREE_PLANS + 6
    compare(ours, plain, 4)
    assert len(calls[-1]) == 8


def test_more_parameters_than_one_call_takes_are_shared_out(monkeypatch):
    monkeypatch.setattr(batches, "MOST_PARAMETERS", 2)
    compare(*pair(AdamW))


@pytest.mark.slow
def test_the_largest_call_is_within_the_languages_limits():
    betas = torch.tensor(0.9), torch.tensor(0.99)
    ps = parameters([(2,)] * batches.MOST_PARAMETERS)
    optimizer = fuse(AdamW(ps, torch.tensor(0.1), betas, amsgrad=True, fused=True))
    give_gradients(optimizer, 0)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(0.0)
    optimizer.step()


def test_a_capturable_step_reads_its_tensors_without_the_host(each_backend, monkeypatch):
    tensors = [torch.tensor(value) for value in (0.25, 0.5, 0.75)]
    ours = fuse(AdamW(parameters(), tensors[0], (*tensors[1:],), capturable=True))
    plain = AdamW(parameters(), 0.25, (0.5, 0.75))
    for step in range(3):
        give_gradients(ours, step), give_gradients(plain, step)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "item", None), patch.setattr(torch.Tensor, "__float__", None)
            ours.step()
        plain.step()
        tensors[0] /= 2
        plain.param_groups[0]["lr"] /= 2
    assert_close((held_by(ours), ours.state_dict()["state"]), (held_by(plain), plain.state_dict()["state"]))


@pytest.mark.interpreter
def test_a_captured_step_replays_as_its_kernels_alone(monkeypatch, interpreted):
    cuda = StandInStreams(monkeypatch)
    ours, plain = fuse(AdamW(parameters(), lr := torch.tensor(0.1), capturable=True)), AdamW(parameters(), 0.1)
    give_gradients(ours, 0), give_gradients(plain, 0)
    ours.step(), plain.step()
    ours.param_groups[0]["eps"] = plain.param_groups[0]["eps"] = 0.5
    with cuda.graph() as nodes:
        ours.step()
    for rate in (0.2, 0.05):
        lr.fill_(rate)
        plain.param_groups[0]["lr"] = rate
        plain.step()
        for _, replay in nodes:
            replay()
    assert_close(held_by(ours), held_by(plain))
    assert [kind for kind, _ in nodes] == ["kernel"] * 2
    with cuda.graph(), pytest.raises(RuntimeError, match="capturable=True"):
        fuse(plain).step()


@pytest.mark.parametrize("kind", [Adam, SGD])
def test_an_infinite_parameter_leaves_its_state_finite(kind):
    make = functools.partial(kind, **{"momentum": 0.9} if kind is SGD else {})
    compare(*pair(make, lambda: [nn.Parameter(torch.tensor([1, torch.inf, torch.nan]))]))


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [None, True])
@each_method
def test_a_grad_scaler_skips_and_unscales(make, fused, unscales, each_backend):
    ours, plain = fuse(make(parameters(), fused=fused)), make(parameters())
    scalers = {optimizer: torch.amp.GradScaler("cpu", init_scale=64.0) for optimizer in (ours, plain)}
    for factor in (torch.inf, 1.0, torch.nan, 2.0):
        for optimizer, scaler in scalers.items():
            optimizer.zero_grad()
            scaler.scale(sum(p.sin().sum() for p in held_by(optimizer)) * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert_close(held_by(ours), held_by(plain))
    assert_close([p.grad for p in held_by(ours)], [p.grad for p in held_by(plain)])
    assert_close(ours.state_dict()["state"], plain.state_dict()["state"])


@each_method
def test_a_closure_runs_once_with_gradients_between_the_hooks(make):
    ours, plain = pair(make)
    events = []

    def closure(optimizer):
        optimizer.zero_grad()
        (loss := sum((p * p).sum() for p in held_by(optimizer))).backward()
        events.append("closure")
        return loss

    ours.register_step_pre_hook(lambda optimizer, args, kwargs: events.append((optimizer, args, [*kwargs])))
    ours.register_step_post_hook(lambda *_: events.append("after"))
    with torch.no_grad():
        loss = ours.step(closure=lambda: closure(ours))
    assert events == [(ours, (ours,), ["closure"]), "closure", "after"]
    assert loss == plain.step(lambda: closure(plain))
    assert_same(ours, plain)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_scheduler_may_be_made_before_or_after(is_earlier, launches):
    optimizer = AdamW(parameters([(8,)]))
    scheduler = lr_scheduler.ExponentialLR(optimizer if is_earlier else fuse(optimizer), 0.5)
    give_gradients(fuse(optimizer), 0)
    optimizer.step()
    scheduler.step()
    assert launches == ["adam"] and optimizer.param_groups[0]["lr"] == 0.0005


@each_method
def test_a_schedule_of_rates_and_momenta_is_followed(make):
    ours, plain = pair(make)
    schedulers = [lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10) for optimizer in (ours, plain)]
    for _ in range(5):
        compare(ours, plain, 1)
        for scheduler in schedulers:
            scheduler.step()


@each_method
def test_state_dicts_go_both_ways(make):
    ours, plain = pair(make)
    compare(ours, plain, 2)
    mine, theirs = copy.deepcopy((ours.state_dict(), plain.state_dict()))
    compare(ours, plain, 1)
    ours.load_state_dict(theirs), plain.load_state_dict(mine)
    compare(ours, plain, 2)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_is_fused_and_steps_alone(copier):
    ours, plain = pair(AdamW)
    compare(ours, plain, 1)
    twin, other = copier(ours), copier(plain)
    assert type(twin) is AdamW and type(twin.step) is type(ours.step)
    compare(twin, other)
    assert_same(ours, plain)


def test_fusing_keeps_the_class_and_twice_changes_nothing():
    optimizer = AdamW(parameters())
    before = dict(vars(fuse(optimizer)))
    assert fuse(optimizer) is optimizer and vars(optimizer) == before and type(optimizer) is AdamW
    assert "step" not in vars(AdamW(parameters()))


def test_the_state_is_freed_without_the_collector():
    optimizer = fuse(AdamW(parameters()))
    give_gradients(optimizer, 0)
    optimizer.step()
    gc.collect()  # what a first call's planning has left
    optimizer.step()
    step, state = optimizer.step, weakref.ref(optimizer.state[held_by(optimizer)[0]]["exp_avg"])
    del optimizer
    assert state() is None
    with pytest.raises(ReferenceError, match="keep the optimizer"):
        step()


@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_graph_that_saved_a_parameter_sees_the_step(shape, each_backend):
    optimizer = fuse(AdamW(ps := parameters([shape])))
    give_gradients(optimizer, 0)
    loss = ps[0].sin().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("is_direct", [False, True])
def test_the_step_may_be_compiled(is_direct):
    ours, plain = pair(AdamW)
    step = torch.compile(ours.step if is_direct else lambda: ours.step(), backend="aot_eager")
    for seed in range(3):
        give_gradients(ours, seed), give_gradients(plain, seed)
        step(), plain.step()
    assert_same(ours, plain)


class Tagged(torch.Tensor):
    pass


def aliased():
    (p,) = parameters([(6,)])
    return [p, nn.Parameter(p.detach()[2:])]


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: [*parameters(), *parameters([(3,)], torch.complex64)], {}, "1 parameter of .*: a complex gradient"),
        (lambda: [*parameters(), torch.ones(3).as_subclass(Tagged)], {}, "the tensor subclass Tagged"),
        (lambda: [p.detach() for p in parameters()], {"differentiable": True}, "3 parameters .*differentiable=True"),
        (aliased, {}, "ps1 overlaps ps0"),
    ],
)
@each_method
def test_what_cannot_be_fused_takes_pytorchs_step_with_one_warning(make, build, options, cause):
    ours, plain = pair(functools.partial(make, **options), build)
    calls = []
    ours.register_step_post_hook(lambda *_: calls.append(None))
    with pytest.warns(UserWarning, match=cause) as caught:
        compare(ours, plain)
    assert [warning.filename for warning in caught] == [__file__] and len(calls) == 3


def test_a_sparse_gradient_is_pytorchs_to_take_or_refuse():
    ours, plain = pair(MOMENTUM)
    refusing = fuse(Adam(parameters()))
    for optimizer in (ours, plain, refusing):
        give_gradients(optimizer, 0)
        held_by(optimizer)[0].grad = held_by(optimizer)[0].grad.to_sparse()
    with pytest.warns(UserWarning, match="a sparse gradient"):
        ours.step(), plain.step()
    assert_close(held_by(ours), held_by(plain))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="does not support sparse gradients"):
        refusing.step()


@each_method
def test_each_rank_updates_its_own_shards(make):
    def run(mesh):
        placements = [[Shard(0)], [Replicate()], [Shard(1)]]
        spread = lambda tensors: [placed(t, mesh, at) for t, at in zip(tensors, placements, strict=True)]  # noqa: E731
        ours, plain = fuse(make([nn.Parameter(p) for p in spread(parameters())])), make(parameters())
        for step in range(2):
            give_gradients(plain, step)
            for p, grad in zip(held_by(ours), spread([p.grad for p in held_by(plain)]), strict=True):
                p.grad = grad
            version = held_by(ours)[0]._version
            ours.step(), plain.step()
            assert held_by(ours)[0]._version > version
        assert_close([p.full_tensor() for p in held_by(ours)], held_by(plain))

    on_ranks((2,), run)


def test_other_optimizers_are_refused():
    class Clipped(AdamW):
        @functools.wraps(AdamW.step)
        def step(self, closure=None):
            return super().step(closure)

    class Named(AdamW):
        pass

    replaced = SGD(parameters())
    replaced.step = lambda: None
    for optimizer, message in [
        (torch.optim.RMSprop(parameters()), "takes the AdamW, Adam or SGD of torch.optim, not .*RMSprop"),
        (Clipped(parameters()), "Clipped, which overrides step"),
        (replaced, "has been replaced"),
    ]:
        with pytest.raises(TypeError, match=message):
            fuse(optimizer)
    compare(*pair(Named))


@pytest.mark.parametrize("is_earlier", [False, True])
def test_accelerates_wrapper_runs_the_fused_step(is_earlier, launches):
    accelerate = pytest.importorskip("accelerate")
    with warnings.catch_warnings(action="ignore"):
        accelerate.Accelerator(cpu=True)
    try:
        optimizer, scaler = AdamW(ps := parameters([(8,)])), torch.amp.GradScaler("cpu")
        wrapper = accelerate.optimizer.AcceleratedOptimizer(optimizer if is_earlier else fuse(optimizer), scaler=scaler)
        assert fuse(wrapper) is wrapper
        for _ in range(2):
            scaler.scale(ps[0].sum()).backward()
            wrapper.step()
        assert launches == ["adam"] * 2 and not wrapper.step_was_skipped
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_capturable_step():
    def make(**options):
        return AdamW([nn.Parameter(p.detach().cuda()) for p in parameters(SHAPES * 8)], **options)

    ours, plain = fuse(make(lr=(lr := torch.tensor(0.1, device="cuda")), capturable=True)), make(lr=0.1)
    give_gradients(ours, 0), give_gradients(plain, 0)
    ours.step(), plain.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for rate in (0.2, 0.05):
        lr.fill_(rate)
        plain.param_groups[0]["lr"] = rate
        graph.replay(), plain.step()
    assert_close(held_by(ours), held_by(plain))
