"""Exported modules, launching their kernels on a GPU by themselves."""

import pytest
import torch
from cases import CASES, CONSTANTS, file_of
from standalone import agree, export, load, words_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_an_exported_workload_agrees_with_pytorch(name, tmp_path):
    case = CASES[name]
    given = case.arguments(
        case.medium if name not in ("concat_many", "regroup") else case.small, torch.bfloat16, "cuda"
    )
    kernels = load(export(tmp_path, file_of(name), name, *words_for(given, CONSTANTS)))
    agree(getattr(kernels, name), case.reference, **given)
    assert kernels.launched
