"""The examples load, give PyTorch's values, and cost what their comments say."""

import copy
import math
import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from cases import CASES, EXAMPLES, op_of

import topsc


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "train_transformer.py")))


def assert_matches(op, reference, *arguments, tolerance=1e-5):
    """In values and gradients, with the reference in float64."""
    mine = [t.clone().requires_grad_(t.is_floating_point()) for t in arguments]
    exact = [t.double().requires_grad_() if t.is_floating_point() else t for t in arguments]
    got, want = op(*mine), reference(*exact)
    cotangent = torch.randn_like(got)
    got.backward(cotangent)
    want.backward(cotangent.double())
    for actual, expected in [
        (got, want),
        *((a.grad, b.grad) for a, b in zip(mine, exact, strict=True) if b.requires_grad),
    ]:
        assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def assert_one_sweep(report, large, forward, backward):
    """In each pass one launch moves so many tensors of `large` bytes. All else is small, as is what is saved."""
    for launches, count in ((report.forward, forward), (report.backward, backward)):
        *small, largest = sorted(launch.bytes_read + launch.bytes_written for launch in launches)
        assert count * large <= largest <= 1.03 * count * large
        assert sum(small) <= 0.02 * largest
    assert report.saved_bytes <= 0.01 * large


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.tops")), ids=lambda path: path.name)
def test_each_op_of_an_example_file_is_documented(path):
    ops = topsc.load(path)
    assert len(ops) and [name for name in ops if not ops[name].spec.doc] == []


def test_each_workload_is_an_example():
    assert len(CASES) == 28 and [op_of(name).__name__ for name in CASES] == list(CASES)


def test_the_transformer_has_plain_pytorchs_first_losses_in_the_interpreter(script, interpreted):
    text = (EXAMPLES / "attention.tops").read_bytes()
    fused, plain = (list(script.train(glue(), text, 4, 2, 8)) for glue in (script.fused, script.plain))
    assert fused == pytest.approx(plain, rel=1e-5)


def test_the_readmes_example_runs_as_compiled_kernels(compiled):
    assert_matches(op_of("swiglu"), CASES["swiglu"].reference, torch.randn(8, 256))
    layer = torch.nn.TransformerEncoderLayer(256, 4, dropout=0)
    assert_matches(topsc.fuse(copy.deepcopy(layer)), layer.double(), torch.randn(8, 2, 256))


def test_the_training_script_learns_its_text(script, capsys):
    script.main(["--steps", "40", "--batch", "8", "--context", "16", "--compare"])
    step, fused, plain = map(float, capsys.readouterr().out.splitlines()[-1].split())
    assert step == 40 and fused == pytest.approx(plain, rel=1e-2) and fused < 0.7 * math.log(256)


def test_the_training_script_refuses_a_text_that_is_too_short(script, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too short")
    with pytest.raises(SystemExit):
        script.main(["--text", str(tmp_path / "short.txt")])
    assert "has 9 bytes, too few for a context of 64" in capsys.readouterr().err


def test_dropout_add_norm_uses_one_mask_in_both_passes(interpreted):
    op, shape, p = op_of("dropout_add_norm"), (3, 7, 96), 0.25
    # The bits differ from eager's. With the same seed, a row of ones comes out above its mean just where it was kept.
    torch.manual_seed(1)
    kept = op(torch.ones(shape), torch.zeros(shape), torch.ones(96), torch.zeros(96), p) > 0
    assert kept.float().mean() == pytest.approx(1 - p, abs=0.04)

    def seeded(*tensors):
        torch.manual_seed(1)
        return op(*tensors, p)

    def reference(x, residual, w, b):
        return F.layer_norm(x * kept / (1 - p) + residual, w.shape, w, b)

    assert_matches(seeded, reference, torch.randn(shape), torch.randn(shape), torch.randn(96), torch.randn(96))


def test_dropout_add_norm_drops_nothing_in_evaluation(interpreted):
    assert_matches(
        lambda *tensors: op_of("dropout_add_norm")(*tensors, training=False),
        lambda x, residual, w, b: F.layer_norm(x + residual, w.shape, w, b),
        *(torch.randn(shape) for shape in [(5, 40), (5, 40), (40,), (40,)]),
    )


def test_dropout_add_norm_stores_no_mask():
    x = meta(32, 512, 1024)
    report = op_of("dropout_add_norm").inspect(x, meta(*x.shape), meta(1024), meta(1024))
    assert_one_sweep(report, x.nbytes, forward=3, backward=5)


def test_capped_softmax_matches_pytorch(interpreted):
    def reference(scores, keep):
        visible = keep[:, None, None] & torch.ones(5, 11, dtype=torch.bool).tril(11 - 5)
        return (50 * torch.tanh(scores / 50)).masked_fill(~visible, torch.finfo(torch.float32).min).softmax(-1)

    keep = torch.arange(11) >= torch.tensor([0, 3, 8])[:, None]  # in the last, two queries see no key at all
    assert_matches(op_of("capped_softmax"), reference, 20 * torch.randn(3, 2, 5, 11), keep, tolerance=2e-5)


def test_capped_softmax_stores_no_mask_and_nothing_but_its_result():
    scores = meta(4, 16, 1024, 1024)
    report = op_of("capped_softmax").inspect(scores, meta(4, 1024, dtype=torch.bool))
    assert_one_sweep(report, scores.nbytes, forward=2, backward=3)


@pytest.mark.parametrize(("rows", "words"), [(7, 50), (2, 150_000)])
def test_cross_entropy_matches_pytorch(interpreted, rows, words):
    target = torch.tensor([words - 1, -100, 0, 3, 3, 17, -100][:rows])
    assert_matches(
        op_of("cross_entropy"),
        lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
        3 * torch.randn(rows, words),
        target,
    )


def test_cross_entropy_over_150_000_words_stores_no_probabilities():
    logits = meta(4096, 150_000)
    report = op_of("cross_entropy").inspect(logits, meta(4096, dtype=torch.int64))
    assert_one_sweep(report, logits.nbytes, forward=1, backward=2)


def test_the_paged_decode_loop_gives_the_tokens_of_pytorch_with_no_cache(capsys):
    runpy.run_path(str(EXAMPLES / "decode_paged.py"))["main"](["--backend", "interpret", "--steps", "6"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("18 of 18 tokens")


def test_the_chunked_head_has_eagers_loss_and_gradients_in_a_fraction_of_its_memory(capsys):
    words = ["--backend", "interpret", "--rows", "67", "--words", "1000", "--width", "4", "--chunk", "8"]
    runpy.run_path(str(EXAMPLES / "chunked_head.py"))["main"](words)
    _, ours, theirs, error = (line.replace(",", "").split() for line in capsys.readouterr().out.splitlines())
    assert float(ours[1]) == pytest.approx(float(theirs[1]), rel=1e-5) and float(error[-1]) < 1e-5
    assert int(ours[2]) < 67 * 1000 * 4 / 3 and int(theirs[2]) > 2 * 67 * 1000 * 4
