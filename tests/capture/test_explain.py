"""What `topsc.explain` reports, and through it, how regions are cut."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import checked
from small_functions import COVERED, MIXED, arguments_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import topsc


def explained(function):
    return topsc.explain(function, *arguments_of(function))


def launches(report):
    return [len(region.launches) for region in report.regions]


def test_a_spec_can_be_pasted_into_a_file_and_called_with_other_sizes(tmp_path):
    def add_norm(x, y, w):
        return F.rms_norm(x + y, [8], w, eps=1e-5)

    (region,) = explained(add_norm).regions
    (tmp_path / "pasted.tops").write_text(region.spec)
    x, y, w = torch.randn(5, 7, 20), torch.randn(5, 7, 20), torch.randn(20)
    assert_close(topsc.load(tmp_path / "pasted.tops")[region.name](x, y, w), F.rms_norm(x + y, [20], w, eps=1e-5))


@pytest.mark.parametrize("name", ["autocast_inside", "lstm_cell", "dropout", "breaks_the_graph", "scaled_by_columns"])
def test_the_printed_report_is_a_tops_file(name):
    report = explained((COVERED | MIXED)[name])
    assert set(topsc.loads(str(report))) == {region.name for region in report.regions}
    assert all(call.reason in str(report) for call in report.left)


@pytest.mark.parametrize(
    ("name", "op", "reason"),
    [
        ("lstm_cell", "matmul", "a matrix product"),
        ("unet_block", "avg_pool2d", "pooling"),
        ("dropout", "dropout", "random numbers"),
        ("custom_backward", "autograd_function_apply", "keeps its own backward"),
        ("sorts_and_scans", "cumprod", "no counterpart in the language"),
        ("complex_numbers", "mul", "complex64"),
        ("data_dependent_shape", "index", "outside the graphs"),
    ],
)
def test_what_is_left_has_its_reason(name, op, reason):
    torch._dynamo.reset()  # other tests compile these functions with other options
    assert any(call.op == op and reason in call.reason for call in explained((COVERED | MIXED)[name]).left)


def test_regions_and_what_is_left_point_at_the_users_line():
    report = explained(lambda x, m: nn.SiLU()(x) @ m)
    line = test_regions_and_what_is_left_point_at_the_users_line.__code__.co_firstlineno + 1
    assert [part.where for part in (*report.regions, *report.left)] == [f"{__file__}:{line}"] * 2


def test_launches_and_bytes_are_counted_before_and_after():
    report = topsc.explain(lambda x, y: (F.silu(x) * y).cumprod(0), torch.ones(100), torch.ones(100))
    assert (report.eager_launches, report.launches, report.share) == (3, 2, 2 / 3)
    assert (report.eager_bytes, report.bytes) == (400 * (2 + 3 + 2), 400 * (3 + 2))


def test_code_that_dynamo_skips_is_reported_as_left():
    report = explained(lambda x: torch.compiler.disable(lambda y: y.sin().cos())(x * 2))
    assert report.share == 1 / 3


def test_explaining_a_module_does_not_fuse_it():
    module = nn.GELU()
    assert launches(topsc.explain(module, torch.ones(3))) == [1]
    assert "forward" not in vars(module)


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="a function or a module"):
        topsc.explain(nn.GELU, torch.ones(3))


def test_views_and_idle_dropout_alone_make_no_region():
    report = explained(lambda x, m: F.dropout(x @ m, training=False).view(6, 8).T.chunk(2)[1].float().T @ m[:4])
    assert report.regions == []


def test_independent_work_before_one_heavy_op_shares_a_launch():
    def attend(x, m, w):
        return F.scaled_dot_product_attention((x @ m).sin(), (x @ m.T).cos() * w, (x @ m).tanh())

    assert launches(explained(attend)) == [1]


def test_work_on_weights_sinks_into_its_reader():
    def scaled(x, m, w):
        scale = 1 + w
        return (x.sin() @ m) * scale

    assert [region.ops for region in explained(scaled).regions] == [("sin",), ("add", "mul")]


def test_equal_regions_have_equal_text_whatever_their_sizes():
    report = explained(lambda x, m: F.gelu(F.gelu(x @ m) @ m[:, :4]))
    assert len(report.regions) == 2
    assert report.regions[0].op is report.regions[1].op


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_under_autocast_a_region_stores_what_the_matrix_products_read(mode):
    @torch.autocast("cpu", torch.bfloat16)
    def project(x, m):
        y = x.sin()
        return y @ m, F.linear(y, m)

    with mode():
        (region,) = checked(project, *arguments_of(project), tolerance=6e-2).regions
    assert region.launches[0].bytes_written == 2 * 3 * 8 * 2


@pytest.mark.parametrize(
    "step",
    [lambda x: (x.roll(1, 0) + x.roll(-1, 1) + x).tanh(), lambda x: x.log_softmax(0).log_softmax(1)],
    ids=["stencil", "sinkhorn"],
)
def test_kernels_do_not_grow_with_the_length_of_an_unrolled_loop(step):
    def largest_kernel(steps):
        def loop(x):
            for _ in range(steps):
                x = step(x)
            return x

        report = topsc.explain(loop, torch.randn(16, 16))
        return max(len(launch.source) for region in report.regions for launch in region.launches)

    assert largest_kernel(18) < 1.5 * largest_kernel(6)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_the_ops_that_pytorch_picks_on_a_gpu_are_captured():
    """Fake tensors take the routes of real ones, through cuDNN's batch norm if this build has it."""

    def norms(image, c):
        y = F.group_norm(F.batch_norm(image, c, c, c, c).relu_(), 2, c, c).flatten(2).mT
        return F.dropout(F.rms_norm(F.layer_norm(y, [4], c, c), [4], c), training=False).softmax(-1, torch.float32)

    with FakeTensorMode():
        image, c = (torch.empty(shape, dtype=torch.float16, device="cuda") for shape in [(2, 4, 6, 6), (4,)])
    report = topsc.explain(norms, image, c)
    assert (len(report.regions), report.left) == (1, [])


def test_eager_is_not_charged_for_rows_that_it_does_not_look_up():
    report = topsc.explain(lambda index, table: F.embedding(index, table), torch.arange(3), torch.ones(1000, 10))
    assert report.eager_bytes == report.bytes == 3 * 8 + 2 * 3 * 40
