"""Random well-typed specs give PyTorch's values in both passes, and touch only the memory that they should.

`--programs 5000` runs that many seeds. Hypothesis drives the same generator, and shrinks what fails.
"""

import random

import irregular_programs
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from rounding_trials import rounding_trial
from trials import trial

BATCH = 10


def pytest_generate_tests(metafunc):
    for name, usual in (("first", 100), ("fewer", 30)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(0, metafunc.config.getoption("--programs") or usual, BATCH))


def test_seeded_programs_match_pytorch(first):
    ran = 0
    for seed in range(first, first + BATCH):
        print(f"seed {seed}")
        ran += trial(random.Random(seed), compile_share=0.05)
    assert ran >= BATCH // 2


def test_programs_that_write_in_place_scan_or_have_ragged_rows_match_pytorch(first):
    ran = 0
    for seed in range(first, first + BATCH):
        print(f"seed {seed}")
        ran += trial(random.Random(seed), compile_share=0.05, draw=irregular_programs.draw)
    assert ran >= BATCH // 2


def test_compiled_programs_round_ties_and_whole_quotients_as_pytorch_does(fewer, compiled):
    ran = 0
    for seed in range(fewer, fewer + BATCH):
        print(f"seed {seed}")
        ran += rounding_trial(random.Random(seed))
    assert ran >= BATCH // 2


@settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False))
def test_programs_that_hypothesis_draws_match_pytorch(source):
    trial(source, log=lambda text: note(str(text)))
