"""`rearrange` against einops, on random patterns: the same elements, the same gradient and the same refusals."""

import math
import random

import einops
import pytest
import torch

import topsc


def side(names, chance):
    """The names in groups, with axes of size 1 among them."""
    groups = []
    for name in names:
        if groups and chance.random() < 0.4:
            groups[-1].append(name)
        else:
            groups.append([name])
    if chance.random() < 0.3:
        groups.insert(chance.randint(0, len(groups)), [])
    return groups


def written(groups, chance):
    words = [group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups]
    return " ".join(chance.choice(["1", "()"]) if word == "()" else word for word in words)


def random_call(chance):
    """A pattern that einops accepts, the shape of its input, and the sizes that must be given."""
    sizes = {name: chance.choice([1, 2, 2, 3, 5]) for name in "abcde"[: chance.randint(1, 5)]}
    left, moved = side(list(sizes), chance), chance.sample(list(sizes), len(sizes))
    shape = [math.prod(sizes[name] for name in group) for group in left]
    given = {name: sizes[name] for group in left for name in chance.sample(group, len(group))[chance.random() < 0.8 :]}
    if chance.random() < 0.4:
        at = chance.randint(0, len(left))
        left.insert(at, ["..."])
        shape[at:at] = chance.choices([1, 2, 3], k=chance.randint(0, 2))
        moved.insert(chance.randint(0, len(moved)), "...")
    return f"{written(left, chance)} -> {written(side(moved, chance), chance)}", shape, given


def rearranged(x, pattern, **given):
    parameters = [f"x: {'list' if isinstance(x, list) else 'tensor'}", *(f"{name}: int" for name in given)]
    arguments = ["x", repr(pattern), *(f"{name}={name}" for name in given)]
    return topsc.loads(f"op f({', '.join(parameters)}) {{ return rearrange({', '.join(arguments)}) }}").f(x, **given)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)], ids=len)
def test_a_random_pattern_moves_elements_and_gradients_as_einops_does(seeds, interpreted):
    for seed in seeds:
        chance = random.Random(seed)
        pattern, shape, given = random_call(chance)
        x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if seed % 2 else torch.randn(shape)
        x.requires_grad_()
        got, expected = rearranged(x, pattern, **given), einops.rearrange(x, pattern, **given)
        assert torch.equal(got, expected), (pattern, shape, given)
        cotangent = torch.randn(expected.shape)
        assert torch.equal(*(torch.autograd.grad(y, x, cotangent)[0] for y in (got, expected))), (pattern, shape, given)


def test_a_spoilt_call_is_refused_exactly_when_einops_refuses_it():
    refused = 0
    for seed in range(400):
        chance = random.Random(seed)
        pattern, shape, given = random_call(chance)
        words = pattern.replace("(", "( ").replace(")", " )").split()
        at = chance.randrange(len(words))
        match seed % 4:
            case 0:
                words[at : at + chance.randint(0, 1)] = [
                    chance.choice(["a", "z", "(", ")", "1", "2", "...", "->", ","])
                ]
            case 1:
                del words[at]
            case 2:
                shape = [n + chance.randint(0, 1) for n in shape] + [2] * (chance.random() < 0.2)
            case 3:
                given = {name: n + chance.randint(0, 1) for name, n in given.items() if chance.random() < 0.8}
        x, pattern = torch.randn(shape), " ".join(words)
        try:
            expected = einops.rearrange(x, pattern, **given)
        except (einops.EinopsError, ValueError):
            refused += 1
            with pytest.raises(topsc.TopsError):
                rearranged(x, pattern, **given)
        else:
            assert torch.equal(rearranged(x, pattern, **given), expected), (pattern, shape, given)
    assert 100 < refused < 400


def test_a_list_is_stacked_first(interpreted):
    xs = list(torch.randn(3, 2, 4))
    assert torch.equal(
        rearranged(xs, "k a (b c) -> a c (b k)", c=2), einops.rearrange(xs, "k a (b c) -> a c (b k)", c=2)
    )
