"""A fused module through its life: settings, hooks, copies, other models of its class, and where fusing stops."""

import copy
import functools
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import topsc
from topsc.capture import tracing
from topsc.runtime.host import backends, private_threads


def is_fused(result):
    return type(result.grad_fn).__module__.startswith(("topsc", "torch.autograd.function"))


def saved_bytes_and_gradient(module, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        result = module(x)
    return sum(saved), torch.autograd.grad(result.sum(), x)[0]


@pytest.fixture
def x():
    return torch.randn(3, 4, requires_grad=True)


@pytest.fixture
def few_graphs(monkeypatch):
    monkeypatch.setattr(tracing, "_GRAPHS", 2)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        yield


@pytest.fixture
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*topsc")
        yield


class Checkpointing(nn.Module):
    """Each subclass's `forward` is wrapped, and only the outermost wrapper checkpoints."""

    def __init_subclass__(cls):
        forward = cls.forward

        @functools.wraps(forward)
        def wrapper(self, *args):
            if type(self).forward is wrapper:
                return checkpoint(functools.partial(forward, self), *args, use_reentrant=False)
            return forward(self, *args)

        cls.forward = wrapper


@pytest.mark.parametrize("steps", ["class", "module", "module class", "class subclass", "module subclass"])
def test_a_wrapper_that_must_be_outermost_still_checkpoints_and_its_inside_is_fused(x, steps, quiet):
    class Layer(Checkpointing):
        def forward(self, x):
            return (x @ x.T).sin().exp()

    layer = Layer()
    eager_saved, expected = saved_bytes_and_gradient(layer, x)
    for step in steps.split():
        if step == "subclass":
            layer.__class__ = type("Sharded", (Layer,), {})
        else:
            topsc.fuse(Layer if step == "class" else layer)
    saved, gradient = saved_bytes_and_gradient(layer, x)
    assert saved == eager_saved and is_fused(layer(x))
    assert_close(gradient, expected)


def test_a_hugging_face_layer_keeps_its_checkpointing_when_its_class_is_fused(quiet):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model, x = transformers.LlamaModel(config).train(), torch.randn(2, 3, 8, requires_grad=True)
    model.gradient_checkpointing_enable()

    def run(x):
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    eager_saved, expected = saved_bytes_and_gradient(run, x)
    layer, results = model.layers[0], []
    layer.__class__ = topsc.fuse(type("Layer", (type(layer),), {}))
    layer.register_forward_hook(lambda module, args, result: results.append(result))
    saved, gradient = saved_bytes_and_gradient(run, x)
    assert saved == eager_saved and is_fused(results[0])
    assert_close(gradient, expected, rtol=1e-4, atol=1e-4)


def on_autograds_thread(work, depth=61, caller=None):
    """Backward passes on the CPU move to a thread of autograd's once they are nested this deep."""
    caller = caller or threading.get_ident()

    def hook(_):
        if depth:
            return on_autograds_thread(work, depth - 1, caller)
        assert threading.get_ident() != caller
        return work()

    with torch.enable_grad():
        x = torch.zeros((), requires_grad=True)
        x.register_hook(hook)
        x.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, topsc.fuse, torch.compile(backend="aot_eager")], ids="123")
def test_a_recomputation_on_autograds_thread_keeps_the_backend(x, reentrant, wrap):
    op, threads, errors = topsc.loads("op f(x: [N, D]) { return softmax(x) * x }").f, set(), []
    inner = wrap(lambda x: op(x))

    def block(x):
        threads.add(threading.get_ident())
        return inner(x)

    with topsc.backend("torch"):
        loss = checkpoint(block, x, use_reentrant=reentrant).sum()

    def backward():
        try:
            loss.backward()
        except RuntimeError as error:  # PyTorch loses an error that leaves nested backward passes on two threads
            errors.append(str(error))

    # Only this backend refuses CPU tensors, so its error shows where the recomputation ran.
    with topsc.backend("triton"):
        on_autograds_thread(backward)
    assert len(threads) == 2 and len(errors) == 1 and "triton" in errors[0]
    assert_close(inner(x), x.softmax(-1) * x)


def test_autograds_thread_follows_nested_blocks_and_forgets_them():
    seen = []

    def look():
        on_autograds_thread(lambda: seen.append(backends.chosen()))

    def look_around_a_block():
        with topsc.backend("triton"):
            seen.append(backends.chosen())
        seen.append(backends.chosen())

    with topsc.backend("interpret"):
        with topsc.backend("torch"):
            look()
        on_autograds_thread(look_around_a_block)
    look()
    assert seen == ["torch", "triton", "interpret", None]


def test_a_users_thread_and_its_backward_pass_do_not_see_anothers_backend():
    seen = []

    def look():
        seen.append(backends.chosen())
        on_autograds_thread(lambda: seen.append(backends.chosen()))
        with topsc.backend("torch"):
            on_autograds_thread(lambda: seen.append(backends.chosen()))

    with topsc.backend("interpret"):
        (thread := threading.Thread(target=look)).start()
        thread.join()
    assert seen == [None, None, "torch" if private_threads._native("_remove_obj_from_tls") else None]


def test_a_block_holds_for_its_own_thread_without_pytorchs_thread_local_objects(monkeypatch):
    monkeypatch.setattr(private_threads, "_native", lambda name: None)
    with topsc.backend("interpret"):
        assert backends.chosen() == "interpret"
    assert backends.chosen() is None


def test_a_block_inside_a_compiled_function_breaks_no_graph(x):
    op = topsc.loads("op f(x: [N, D]) { return 2 * x }").f

    def doubled(x):
        with topsc.backend("interpret"):
            return op(x)

    assert_close(torch.compile(doubled, backend="eager", fullgraph=True)(x), 2 * x)


GLOBAL_HOOKS = {
    "forward_pre": lambda scale: lambda module, args: args[0] * scale,
    "forward": lambda scale: lambda module, args, result: result * scale,
    "full_backward_pre": lambda scale: lambda module, outputs: (outputs[0] * scale,),
    "full_backward": lambda scale: lambda module, inputs, outputs: (inputs[0] * scale,),
}


@pytest.mark.filterwarnings("ignore:.*is not fused")  # Dynamo cannot trace backward hooks
@pytest.mark.parametrize("kind", GLOBAL_HOOKS)
def test_global_hooks_run_from_when_they_are_added_until_they_are_removed(x, kind, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # removing a hook does not reset it

    class Model(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x.sin()

    def life(model):
        def step():
            result = model(x)
            return result, torch.autograd.grad(result.sum(), x)

        steps = [step()]
        for scale in (2, 3):
            with getattr(every_module, f"register_module_{kind}_hook")(GLOBAL_HOOKS[kind](scale)):
                steps.append(step())
        return [*steps, step()]

    model = Model(nn.Linear(4, 4), nn.GELU())
    expected = life(model)
    assert_close(life(topsc.fuse(model)), expected)
    assert len(topsc.explain(model, x).regions) == 1 and topsc.explain(model, x).share == 1


def test_a_global_hook_is_seen_after_a_graph_break(x):
    inner = nn.Tanh()

    @topsc.fuse
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return inner(y)

    broken(x)
    with every_module.register_module_forward_hook(lambda module, args, result: result + 1):
        assert_close(broken(x), x.sin().tanh() + 1)


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x.sin() * self.factor


class CopiesItself(Scale):
    def __copy__(self):
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


@pytest.mark.parametrize("kind", [Scale, CopiesItself])
@pytest.mark.parametrize("first", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_or_a_replica_is_fused_and_runs_as_itself(x, kind, first, duplicate):
    module = first(topsc.fuse(kind()))
    other = duplicate(module)
    other.factor = 3.0
    assert type(other) is kind and is_fused(other(x))
    assert_close((module(x), other(x), other.forward(x)), (x.sin() * 2, x.sin() * 3, x.sin() * 3))


def test_a_module_that_version_0_1_pickled_has_shallow_copies_of_its_own(x):
    made = pickle.dumps(nn.LeakyReLU(), protocol=0)
    module = pickle.loads(made[:-3] + b"sVforward\nctopsc.capture.fusing\nFusedForward\n(g4\nNtRsb.")
    other = copy.copy(module)
    other.negative_slope = 1.0
    assert_close(other(x), x)


def test_a_copy_of_a_module_whose_fused_forward_was_taken_away_is_plain(x):
    module = topsc.fuse(Scale())
    del module.forward
    assert vars(copy.copy(module)).keys() == vars(Scale()).keys()


def test_a_parametrized_module_can_be_fused_and_copied(x):
    module = topsc.fuse(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    other, expected = copy.deepcopy(module), module(x)
    nn.init.ones_(module.bias)
    assert_close(other(x), expected)


@pytest.mark.parametrize("fused", ["class", "module", "function"])
@pytest.mark.parametrize("breaks", [False, True])
def test_models_of_one_class_do_not_share_a_limit(few_graphs, quiet, fused, breaks):
    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            if breaks:
                torch._dynamo.graph_break()
            return x.sin() * self.weight

    run = topsc.fuse(lambda model, x: model(x)) if fused == "function" else lambda model, x: model(x)
    if fused == "class":
        topsc.fuse(Model)
    for model in [Model(width) for width in range(2, 7)]:
        assert is_fused(run(topsc.fuse(model) if fused == "module" else model, torch.ones(len(model.weight))))


def test_a_module_at_its_limit_warns_and_keeps_its_graphs_and_others_go_on(few_graphs):
    @topsc.fuse
    class Model(nn.Module):
        def forward(self, x):
            return x.sin() * 2

    model, inputs = Model(), [torch.ones([1] * rank, requires_grad=True) for rank in range(3)]
    assert is_fused(model(inputs[0])) and is_fused(model(inputs[1]))
    with pytest.warns(UserWarning, match=r"Model\.forward` has reached topsc\.fuse's limit of 2 graphs") as caught:
        assert_close(model(inputs[2]), inputs[2].sin() * 2)
    assert caught[0].filename == __file__
    assert is_fused(model(inputs[0])) and is_fused(Model()(inputs[2]))


def test_a_function_at_its_limit_warns_or_raises_as_dynamo_is_told(few_graphs):
    fused = topsc.fuse(lambda x: x.sin() * 2)
    with pytest.warns(UserWarning, match="limit of 2 graphs"):
        for rank in range(3):
            fused(torch.ones([1] * rank))
    failing = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
    with failing, pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        fused(torch.ones(1, 1, 1, 1))


def test_a_function_that_dynamo_gives_up_on_warns(x):
    def looping(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    with pytest.warns(UserWarning, match="`looping` is not fused by topsc"):
        assert_close(topsc.fuse(looping)(x), x.sin().sin())


def test_a_container_of_pytorchs_that_dynamo_gives_up_on_warns(x):
    model = topsc.fuse(nn.Sequential(nn.Tanh(), nn.GELU()))
    model[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    with pytest.warns(UserWarning, match=r"`Sequential\.forward` is not fused by topsc"):
        model(x)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("pause", "cause"),
    [
        (Watching, "TorchDispatchMode"),
        (lambda: torch._dynamo.config.patch(disable=True), "turned off"),
        (lambda: torch.compiler.set_stance("force_eager"), "turned off"),
    ],
)
def test_fusing_warns_while_dynamo_stands_aside_and_then_goes_on(x, pause, cause):
    fused = topsc.fuse(lambda x: x.sin() * 2)
    with pytest.warns(UserWarning, match=f"is not fused by topsc.*{cause}"), pause():
        assert_close(fused(x), x.sin() * 2)
    assert is_fused(fused(x))


@pytest.mark.parametrize("recursive", [False, True])
def test_a_function_that_the_user_keeps_from_dynamo_stays_plain_with_no_warning(x, recursive, quiet):
    plain = torch.compiler.disable(lambda x: x.sin() * 2, recursive=recursive)
    assert not is_fused(topsc.fuse(lambda x: plain(x.cos()))(x))
