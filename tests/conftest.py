"""What all tests share: a cache folder of their own, the backends as fixtures, and the options that widen a run."""

import functools
import gc
import os
import sys

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="launch on the GPU the kernels that tests would interpret")
    parser.addoption("--compiled", action="store_true", help="run as PTX on the CPU the kernels that tests interpret")
    parser.addoption("--slow", action="store_true", help="also run the tests that take long or download a model")
    parser.addoption("--programs", type=int, help="how many seeded random programs of each kind to run")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes long or downloads a model, and runs only with --slow")
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped without one")
    config.addinivalue_line("markers", "interpreter: tampers with the interpreter, so its kernels stay there")
    config.addinivalue_line("markers", "executor: runs PTX on the CPU, and is skipped without a C++ compiler")
    if config.getoption("--gpu") and config.getoption("--compiled"):
        raise pytest.UsageError("--gpu and --compiled name two places for the same kernels: give one")
    if config.getoption("--gpu") and not _has_gpu():
        raise pytest.UsageError("--gpu needs a GPU, and PyTorch sees none")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("executor") or item.config.getoption("--compiled"):
        _need_executor()


def _need_executor():
    import executor

    if reason := executor.missing():
        pytest.skip(reason)
    gc.freeze()  # at each launch, it looks for tensors first among the objects that are not frozen


@functools.cache
def _executor():
    """One for the process, since an op keeps what it has made ready for a driver."""
    import executor

    return executor.Driver()


def _has_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOPSC_CACHE_DIR", os.environ.get("TOPSC_TEST_CACHE_DIR") or str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TOPSC_BACKEND", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _verified_schedules():
    from topsc.codegen import planner
    from topsc.codegen.analysis.verify import verify

    def verified(graph, placement, results, facts, target, schedule=planner.schedule):
        made = schedule(graph, placement, results, facts, target)
        verify(made, facts.values)
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "schedule", verified)
        yield


@pytest.fixture(autouse=True)
def _seeded_and_placed(request):
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    on_gpu, on_executor = request.config.getoption("--gpu"), request.config.getoption("--compiled")
    with pytest.MonkeyPatch.context() as patch:
        if (on_gpu or on_executor) and not request.node.get_closest_marker("interpreter"):
            import torch
            from on_gpu import mirror_interpreted_launches, real_driver

            device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
            mirror_interpreted_launches(patch, device, real_driver if on_gpu else _executor().active)
        yield


@pytest.fixture
def interpreted():
    """Runs the test's ops as generated kernels."""
    import topsc

    with topsc.backend("interpret"):
        yield


@pytest.fixture
def compiled(request):
    """Runs the test's ops as compiled kernels: on the executor, or with --gpu on the GPU."""
    import topsc

    if request.config.getoption("--gpu"):
        with topsc.backend("interpret"):  # which is mirrored
            yield
        return
    _need_executor()
    with _executor().active() as active, topsc.backend("triton"):
        active.launches.clear()
        yield
        assert active.launches


@pytest.fixture(params=["torch", "interpret"])
def each_backend(request):
    import topsc

    with topsc.backend(request.param):
        yield request.param


@pytest.fixture
def driver():
    """Runs the test's ops, on CPU tensors, through Triton's compiler and a stand-in driver."""
    from stand_in import stand_in

    import topsc

    with stand_in() as active, topsc.backend("triton"):
        yield active
