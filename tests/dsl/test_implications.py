"""An op lists only the conditions that say something, and a proof that one follows is never wrong."""

import itertools
import operator
import random

import pytest

from topsc.dsl.check.implications import follows
from topsc.dsl.check.module import load_text
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import maximum, minimum, size, symbol


@pytest.mark.parametrize(
    ("body", "listed"),
    [
        ("return x[:, : D // 2], x[:, D // 2 :]", []),
        ("return x[N // 4 : 3 * N // 4], x[N % 4 :], x[: (N + 1) // 2]", []),
        ("return x[: minimum(N, D), : minimum(N, D)]", []),
        ("return x[-1], x[:-2], x[1:-1]", ["2 <= N"]),
        ("return x[K:], x[:K]", ["0 <= K", "K <= N"]),
        ("require K > 0; return reshape(pad(x, 0, (K - N % K) % K, axis=0), [-1, K, D])", ["1 <= K"]),
        ("require N <= 10**9; return x[: N // 2 + 1]", ["N <= 1000000000", "N // 2 + 1 <= N"]),
        ("a, b = split(x, axis=1); return a * b", ["D % 2 == 0"]),
    ],
)
def test_conditions_that_always_hold_or_follow_from_others_are_not_listed(body, listed):
    (spec,) = load_text(f"op f(x: [N, D], K: int) {{ {body} }}").ops.values()
    assert [condition.rpartition(" (")[0] for condition in spec.conditions] == listed


def test_what_is_proved_holds_for_all_small_numbers():
    chance, leaves = random.Random(0), [symbol("N"), symbol("K", "signed"), *map(size, (0, 1, 2, 3))]
    operations = [minimum, maximum, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]

    def term(depth):
        return (
            chance.choice(operations)(term(depth - 1), term(chance.randrange(depth)))
            if depth
            else chance.choice(leaves)
        )

    proofs = 0
    for _ in range(600):
        claim, known = (Relation(chance.choice(["<=", "<=", "==", "!="]), term(2), term(1)) for _ in range(2))
        if claim.decided() is None and follows(claim, [known]):
            proofs += 1
            for n, k in itertools.product(range(8), range(-7, 8)):
                assert claim.evaluate({"N": n, "K": k}) or not known.evaluate({"N": n, "K": k}), (claim, known, n, k)
    assert proofs > 40
