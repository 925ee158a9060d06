"""The count of a training step's glue is what arithmetic gives, and its table sums launches and averages ratios."""

import pytest
import torch
import training_steps
from inductor_plan import missing
from torch import nn
from training_models import Model
from training_steps import EAGER, FUSED, Glue


def test_a_step_counts_both_passes_and_no_matrix_product():
    model = Model(
        lambda: nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Sigmoid(), nn.Linear(16, 1, bias=False)),
        lambda: {"input": torch.randn(1, 8)},
        loss=lambda output: output,
    )
    seed, row = 4, 16 * 4
    # Each activation reads and writes a row, and its gradient reads two. Fused, the pair does so once.
    assert training_steps.eager(model) == Glue(1 + 4, seed + 2 * (2 + 3) * row)
    assert training_steps.fused(model) == Glue(1 + 2, seed + (2 + 3) * row)


def test_a_summary_has_the_sum_of_launches_and_the_geometric_mean_of_ratios():
    rows = [{EAGER: Glue(600, 10**6), FUSED: Glue(2, 10**5)}, {EAGER: Glue(500, 10**7), FUSED: Glue(3, 4 * 10**6)}]
    assert training_steps.summary("all", rows) == "| all | 1,100 | 5 | 11.0 | 0.200 |"


@pytest.mark.slow
def test_both_compilers_more_than_halve_a_checkpointed_llamas_glue(capsys):
    pytest.importorskip("transformers")
    if reason := missing():
        pytest.skip(reason)
    training_steps.main(["--models", "llama_checkpointed"])
    name, *_, compiled, fused = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert name == "llama_checkpointed" and 0 < float(fused) < float(compiled) < 0.5
