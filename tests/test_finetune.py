"""A real fine-tuning run through `transformers.Trainer` has eager's losses when its model and optimizer are fused."""

import runpy

import pytest
import torch
from cases import EXAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("as_kernels", [False, True], ids=["by default", "compiled"])
def test_the_fused_run_follows_eagers_loss(as_kernels, capsys, monkeypatch, request):
    pytest.importorskip("peft")
    if as_kernels:
        request.getfixturevalue("compiled")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the fixture takes CPU tensors
    script = runpy.run_path(str(EXAMPLES / "finetune.py"))
    del script["SENTENCES"][1:]  # so that the loss falls at every step, which one that learns nothing would not
    steps = 3 if as_kernels else 6
    script["main"](["--steps", str(steps), "--batch", "1"])
    _, eager, fused = zip(
        *(map(float, line.split()) for line in capsys.readouterr().out.splitlines()[-steps:]), strict=True
    )
    assert fused == pytest.approx(eager, abs=0.05) and eager[-1] < eager[0] - 0.15
