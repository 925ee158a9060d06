"""The training benchmark gives no figure for wrong losses or for a rehearsal, and says what it has skipped."""

import json
import math

import liger_peers
import pytest
import qualify
import torch
import training
from slices.journal import PASSED, SKIPPED, Journal, Outcome

LOSSES = [12.0, 11.0, 10.0, 9.0, 8.0]


def reported(folder, capsys, losses):
    """Whether anything failed, and the words of each line."""
    with Journal(folder) as journal:
        journal.begin({"card": "H100", "source": "aaa"})
        for unit, own in losses.items():
            record = {"losses": own, "tokens_per_second": 41_000, "peak_bytes": 3 << 29, "first_step": 2}
            journal.note(training.STEP, unit, Outcome(PASSED, record=record))
        return qualify.report(journal, folder), [line.split() for line in capsys.readouterr().out.splitlines()]


def test_losses_that_drift_apart_late_agree(tmp_path, capsys):
    failed, lines = reported(tmp_path, capsys, {"eager:plain": LOSSES, "topsc:plain": [12.01, 11.02, 10.1, 9.1, 7.0]})
    assert not failed and ["topsc", "plain", "12.0100", "9.1000", "41,000", "1.50", "2.0"] in lines
    assert json.loads((tmp_path / "results.json").read_text())["training"]["eager:plain"]["losses"] == LOSSES


@pytest.mark.parametrize("eager", ["eager:plain", "eager:checkpointed"])
@pytest.mark.parametrize("losses", [[12.0] * 5, [12.1, *LOSSES[1:]], [*LOSSES[:3], math.nan, 8.0]])
def test_a_contender_whose_losses_are_off_fails_and_has_no_figures(eager, losses, tmp_path, capsys):
    failed, lines = reported(tmp_path, capsys, {eager: LOSSES, "topsc:plain": losses})
    assert failed and [len(line) for line in lines if line[:2] == ["topsc", "plain"]] == [4]


def test_losses_with_nothing_to_compare_are_called_unchecked(tmp_path, capsys):
    _, lines = reported(tmp_path, capsys, {"topsc:plain": LOSSES})
    assert ["topsc:plain", "is", "unchecked:"] in [line[:3] for line in lines]


def test_liger_is_skipped_where_it_is_missing(monkeypatch):
    monkeypatch.setattr(liger_peers, "is_installed", lambda: False)
    outcome = training.measure_apart("Liger:plain", rehearse=False)
    assert outcome.status == SKIPPED and "is not installed" in outcome.cause


def test_nothing_is_measured_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        training.main([])
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_the_model_has_the_weights_that_the_table_says():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**training.FULL[0], tie_word_embeddings=True))
    assert round(model.num_parameters() / 1e9, 2) == 1.24


@pytest.mark.slow
@pytest.mark.executor
def test_a_rehearsal_agrees_with_eager_and_keeps_only_the_losses(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert training.main(["--rehearse", "--out", str(tmp_path)]) == 0
    printed, records = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())["training"]
    assert "Nothing was measured" in printed and "Liger:plain skipped" in printed and "tokens/s" not in printed
    assert len(records) == 6 and all([*record] == ["losses"] for record in records.values())
