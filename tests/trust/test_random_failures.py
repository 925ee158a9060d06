"""What random programs have found, each shrunk to a few lines."""

import random

import pytest
import torch
import torch.nn.functional as F
from holding import hold, rand
from trials import trial


def test_a_load_that_is_the_same_along_its_guard_is_broadcast_once():
    body = "(a: [N, A], b: [N, B]) { return concat([a, b], axis=1)[:, 2:] }"

    def same_along_rows(result):
        return rand(len(result), 1).expand(result.shape)

    hold(body, lambda a, b: torch.cat([a, b], 1)[:, 2:], rand(6, 5), rand(6, 3), seed=same_along_rows, pieces=0)


def test_a_statistic_is_read_under_a_select_along_its_row():
    body = "(x: [N, 4*K]) { return rms_norm(flip(log_softmax(x[:, :3*K]), 1)[:, :2*K], [0, 1], eps=0.1) }"

    def reference(x):
        return F.rms_norm(x[:, :9].log_softmax(1).flip(1)[:, :6], (4, 6), eps=0.1)

    hold(body, reference, rand(4, 12), pieces=0, tile=64)


def test_an_atomic_add_takes_a_value_with_fewer_axes_than_its_addresses():
    body = "(x: [N, M], i: i64[K]) { return sum(take(x, i, axis=1), 1) }"
    hold(body, lambda x, i: x[:, i].sum(1), rand(5, 7), torch.tensor([0, 6, 6, 2, 3, 1, 1, 0, 5]), tile=32)


def test_the_part_of_a_reduction_that_nothing_reads_is_not_counted():
    body = "(x: [N + 1, D]) { t = logsumexp(x, 1)[:N]; return pad(t, 2, 1, axis=0), t }"
    hold(body, lambda x: (F.pad(x.logsumexp(1)[:-1], (2, 1)), x.logsumexp(1)[:-1]), rand(4, 12), row=8, tile=16)


@pytest.mark.parametrize("limits", [{}, {"pieces": 0}])
def test_no_load_is_made_for_a_loop_that_is_empty(limits):
    body = "(x: [N, M, 3]) { return repeat_interleave(x, 2, axis=1) }"
    hold(body, lambda x: x.repeat_interleave(2, 1), rand(2, 0, 3), **limits)
    hold("(x: [N], K: int) { return tanh(tile(x, K, axis=0)) }", lambda x, k: x.repeat(k).tanh(), rand(1), 0, **limits)


def test_no_launch_is_made_for_values_that_nothing_reads():
    body = """(x: [1, M + N, D], N: int, K: int) {
        a = log_softmax(x)
        b = where(reshape(arange(K), [K, 1, 1]) % 3 == 1, 0.0, tile(a, K, axis=0))
        return split(b, [N, M], axis=1)[1], b, a
    }"""

    def reference(x, n, k):
        a = x.log_softmax(-1)
        b = torch.where(torch.arange(k)[:, None, None] % 3 == 1, 0.0, a.repeat(k, 1, 1))
        return b[:, n:], b, a

    hold(body, reference, rand(1, 17, 2), 9, 1)


def test_the_variance_of_a_constant_is_taken_inside_its_loop():
    body = "(x: [N, K]) { return layer_norm(pad(x, 1, 0, axis=1, value=0.5)[:, 0], eps=0.1) + x[:, 0] }"
    hold(body, lambda x: x[:, 0] + 0, rand(100, 2), row=4, tile=16, processors=1)


def test_a_part_that_no_lane_selects_counts_no_bytes():
    body = "(a: [M, 8], b: [M, K]) { return pad(log_softmax(concat([b, a, a, b, a], axis=1))[:, :-1], 1, 0, axis=1) }"

    def reference(a, b):
        return F.pad(torch.cat([b, a, a, b, a], 1).log_softmax(1)[:, :-1], (1, 0))

    hold(body, reference, rand(4, 8), rand(4, 3), tile=16, row=2, processors=40, branches=1)


def test_sizes_that_happen_to_be_equal_do_not_factor_each_other_for_ever():
    body = """(x: [M + N, 1 + N], i: i64[N]) {
        rows = tile(take(reshape(x, [1 + N, M + N]), i), 3, axis=1)
        return roll(sin(flip(reshape(rows, [-1]), 0)), -2, axis=0)
    }"""

    def reference(x, i):
        return x[i].repeat(1, 3).flatten().flip(0).sin().roll(-2)

    hold(body, reference, rand(5, 5), torch.tensor([0, 4, 4, 2]), tile=16, row=8, processors=3)


def test_an_empty_tensor_counts_no_bytes_under_a_select():
    body = "(a: [N, K], b: [N, 2*K]) { c = concat([a, b], axis=1); return c + c }"
    hold(body, lambda a, b: 2 * torch.cat([a, b], 1), rand(2, 0), rand(2, 0), pieces=0)


@pytest.mark.parametrize("busy", [[0], [69], [3, 40]])
def test_only_the_part_of_a_table_that_is_searched_is_counted(busy):
    parts = [rand(2, 3 * (place in busy)) for place in range(70)]
    hold("(xs: list[B, _]) { return concat(xs, 1) * 2 }", lambda xs: torch.cat(xs, 1) * 2, parts)


def test_a_table_of_pieces_that_are_nearly_all_empty_is_counted():
    assert trial(random.Random(2376), compile_share=0.05)
