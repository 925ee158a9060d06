"""An exported module's guards are short, and admit exactly the calls that the plan's own do."""

import itertools
import random

import pytest

from topsc.dsl.symbolic.facts import Relation, all_hold, at_most, equal, multiple
from topsc.dsl.symbolic.sizes import group, maximum, minimum, size, symbol
from topsc.export.variants.guards import Divisors, tightest

A, B = symbol("A"), symbol("B")
CALLS = [{"A": a, "B": b} for a, b in itertools.product(range(26), range(10))]


@pytest.mark.parametrize(
    ("guards", "expected"),
    [
        ([at_most(A * B, 64), at_most(2 * A * B, 64), equal(B, 4)], ["B == 4", "A <= 8"]),
        ([multiple(A, 4), multiple(A, 16), multiple(B, 4), multiple(A + B, 4)], ["A % 16 == 0", "B % 4 == 0"]),
        ([at_most(A, 32), at_most(17, A), multiple(A, 16)], ["A == 32"]),
        ([at_most(minimum(A, 64), 100), at_most(A + 1, A + B)], ["1 <= B"]),
        ([at_most(0, (8 * A + 4) // 8), Relation("!=", (8 * A + 4) % 8, size(0))], []),
        ([multiple(A, 8), at_most(32 * ((A + 7) // 8), 5 * A)], ["A % 8 == 0"]),
        ([multiple(A, 4), at_most(32 * ((A + 7) // 8), 5 * A)], ["A % 4 == 0", "32*((A + 7) // 8) <= 5*A"]),
    ],
)
def test_guards_that_follow_from_others_go(guards, expected):
    assert list(map(str, tightest(guards))) == expected


def random_size(source, depth):
    if not depth:
        return source.choice([A, A, B, size(source.choice([1, 2, 3, 4, 8, 16]))])
    a, b, n = random_size(source, depth - 1), random_size(source, source.randrange(depth)), source.choice([2, 4, 8])
    return source.choice(
        [a + b, a - b, a * b, a * n, a // n, a % n, a // b, minimum(a, b), maximum(a, b), group(a + b)]
    )


@pytest.mark.parametrize("seed", range(6))
def test_tightened_guards_admit_the_same_calls_and_their_divisors_divide(seed):
    source = random.Random(seed)
    for _ in range(80):
        call, guards = source.choice(CALLS), []
        for _ in range(source.randint(1, 6)):
            left, right = (random_size(source, source.randrange(3)) for _ in range(2))
            asked = source.choice([at_most(left, right), at_most(left, 16), equal(left, right), multiple(left, 4)])
            guards.append(asked if asked.evaluate(call) else ~asked)
        tight, value = tightest(guards), random_size(source, 2)
        admitted = [call for call in CALLS if all_hold(guards, call)]
        assert [call for call in CALLS if all_hold(tight, call)] == admitted, guards
        divisor = Divisors(tight).of(value)
        assert all(value.evaluate(call) % divisor == 0 if divisor else value.evaluate(call) == 0 for call in admitted)
