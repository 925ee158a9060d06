"""Functions that kernels call, as source. They use only `tl`, since libdevice does not run in the interpreter."""

import re
from collections.abc import Iterable, Mapping

_SOURCE = '''
def exp(x):
    """tl.exp loses abs(x) epsilons in rounding its power of 2. Here what was lost is put back."""
    scaled = x * 0.7213475
    lost = tl.fma(scaled, 3.8093086e-09, tl.fma(scaled, -1.3862944, x))
    root = tl.exp2(scaled)  # of the result, since exp2 gives no subnormals
    return root * tl.where(tl.abs(scaled) < 100, tl.fma(root, lost, root), root)

def quick_exp(x):
    """As tl.exp, with no test for a subnormal result."""
    root = tl.exp2(x * 0.7213475)
    return root * root

def reciprocal(x):
    """Of a number from 1 up, and 0 past 2^64. A division would also test its range, in three times the steps."""
    return tl.rsqrt(x * x)

def with_sign(size, x):
    sign = x.to(tl.int32, bitcast=True) & -0x80000000
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)

def sigmoid(x):
    """Unlike tl.sigmoid, it puts back what is lost in rounding the power of 2."""
    size = lesser(tl.abs(x), 120.0)
    scaled = size * -1.442695
    e = tl.exp2(scaled)
    e = tl.fma(e, tl.fma(scaled, -0.6931472, -1.0 * size), e)
    upper = reciprocal(1 + e)
    return tl.where(x < 0, e * upper, upper)

def tanh(x):
    """A fitted polynomial near 0, where the closed form cancels."""
    s = x * x
    near = tl.fma(s, tl.fma(s, tl.fma(s, tl.fma(s, 0.016437432, -0.052671738), 0.13320725), -0.33332947), 1.0)
    far = tl.fma(reciprocal(tl.exp2(tl.abs(x) * 2.88539) + 1), -2.0, 1.0)
    return tl.where(s >= 0.3025, with_sign(far, x), x * near)

def erf(x):
    """Fitted polynomials: of erf(x) / x near 0, and else of log2(1 - erf(x)). tl.erf picks each coefficient apart."""
    s, size = x * x, tl.minimum(tl.abs(x), 4.0)
    near = tl.fma(s, tl.fma(s, tl.fma(s, -0.025250478, 0.11267777), -0.37612128), 1.1283791)
    far = tl.fma(size, tl.fma(size, tl.fma(size, 0.0003130061, -0.0046902085), 0.033243794), -0.15230376)
    far = tl.fma(size, tl.fma(size, tl.fma(size, far, -0.91669375), -1.6283283), 4.2589978e-05)
    return tl.where(s >= 0.16, with_sign(1 - tl.exp2(far), x), x * near)

def tanh_f64(x):
    e = expm1_f64(-2 * tl.abs(x))
    return tl.where(x == 0, x, tl.where(x < 0, e, -e) / (e + 2))

def expm1(x):
    """The series near 0, where the closed form cancels."""
    near = tl.fma(x, tl.fma(x, tl.fma(x, 1 / 5040, 1 / 720), 1 / 120), 1 / 24)
    near = x * tl.fma(x, tl.fma(x, tl.fma(x, near, 1 / 6), 1 / 2), 1.0)
    return tl.where(tl.abs(x) < 0.5, near, exp(x) - 1)

def expm1_f64(x):
    """Dividing by log(e) in place of x cancels the error of rounding e."""
    e = tl.exp(x)
    return tl.where(e == 1, x, tl.where(tl.abs(x) < 1, (e - 1) * x / tl.log(e), e - 1))

def log1p(x):
    """Dividing by the sum less 1 in place of x cancels the error of rounding the sum."""
    u = 1 + x
    return tl.where(u == 1, x, tl.where(tl.abs(x) < 0.5, tl.log(u) * x / (u - 1), tl.log(u)))

def power(x, y):
    """C's pow. In base 2, so that a whole power of 2 is exact."""
    x, y = tl.broadcast(x, y)
    size = tl.exp2(y * tl.log2(tl.abs(x)))
    size = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1, size)
    whole = tl.floor(y) == y
    odd = whole & (tl.floor(y * 0.5) != y * 0.5)
    negative = (x < 0) | (1 / x < 0)
    size = tl.where(negative & odd, -1.0 * size, size)
    return tl.where((x < 0) & (x > float("-inf")) & ~whole, float("nan"), size)

def power_rn(x, y):
    """In f64, and by squaring under a small whole power, so that a result that can be exact is."""
    square, times = tl.broadcast(x.to(tl.float64), y.to(tl.float64))
    general, result = power(square, times), tl.full(square.shape, 1, tl.float64)
    bits = tl.where(tl.abs(times) < 64, tl.abs(times), 0).to(tl.int32)
    for bit in tl.static_range(6):
        result = tl.where((bits >> bit & 1) == 1, result * square, result)
        square *= square
    is_whole = (bits == tl.abs(times)) & (tl.abs(result) < float("inf"))
    return tl.where(is_whole, tl.where(times < 0, 1 / result, result), general).to(x.dtype)

def floor(x):
    """A GPU's takes a subnormal for 0."""
    below = tl.floor(x)
    return tl.where(below > x, -1.0, below)

def ceil(x):
    above = tl.ceil(x)
    return tl.where(above < x, 1.0, above)

def nearest(x):
    """Ties go to the even number. Adding 2^23 leaves no bits for a fraction."""
    return tl.where(tl.abs(x) < 8388608.0, with_sign(tl.abs(x) + 8388608.0 - 8388608.0, x), x)

def nearest_f64(x):
    size = tl.abs(x) + 4503599627370496.0 - 4503599627370496.0
    return tl.where((tl.abs(x) < 4503599627370496.0) & (x != 0), tl.where(x < 0, -1.0 * size, size), x)

def exp2(x):
    """tl.exp2 gives no subnormals."""
    return tl.exp2(tl.where(x < -100, x + 64, x)) * tl.where(x < -100, 5.421010862427522e-20, 1.0)

def shift_left(x, by, BITS: tl.constexpr):
    return tl.where((by >= 0) & (by < BITS), x << (by & (BITS - 1)), 0)

def shift_right(x, by, BITS: tl.constexpr):
    return tl.where((by >= 0) & (by < BITS), x >> (by & (BITS - 1)), tl.where(x < 0, -1, 0))

def integer_power(x, y):
    """By squaring. Under a negative power only 1 and -1 leave anything."""
    x, y = tl.broadcast(x.to(tl.int64), y.to(tl.int64))
    result, square, bits = x * 0 + 1, x, tl.abs(y)
    bit = 0
    while bit < 63:
        result = tl.where((bits & 1) == 1, result * square, result)
        square *= square
        bits >>= 1
        bit += 1
    return tl.where((y < 0) & (tl.abs(x) != 1), 0, result)

def floor_mod(a, b):
    """The remainder that has the sign of b."""
    a, b = tl.broadcast(a, b)
    r = a % b
    return tl.where((r != 0) & ((r < 0) != (b < 0)), r + b, r)

def floor_divide(a, b):
    a, b = tl.broadcast(a, b)
    r = a % b
    return tl.where((r != 0) & ((r < 0) != (b < 0)), a // b - 1, a // b)

def leading_bits(x, MASK: tl.constexpr):
    """Some bits of an f64, scaled first so that a subnormal has its leading 1 where any other number has."""
    return tl.where(x < 1, x * 1.2676506002282294e30, x).to(tl.int64, bitcast=True) & MASK

def fmod(a, b):
    """C's fmod, which is exact where a GPU's % is not. A turn takes off 25 bits of the quotient, rounding nothing."""
    a, b = tl.broadcast(a, b)
    rest, size = tl.abs(a).to(tl.float64), tl.abs(b).to(tl.float64)
    rest = tl.where((rest < float("inf")) & (size > 0), rest, float("nan"))
    while tl.max(tl.where(rest >= size, 1, tl.zeros([1], tl.int32))) > 0:  # tl.max takes no scalar
        unit = (leading_bits(rest, 0x7FF << 52) | leading_bits(size, (1 << 52) - 1)).to(tl.float64, bitcast=True)
        unit = tl.maximum(unit * tl.where(rest < 1, 2.0**-125, 2.0**-25), size)
        high = (unit.to(tl.int64, bitcast=True) >> 27 << 27).to(tl.float64, bitcast=True)
        times = tl.floor(rest / unit)
        left = rest - times * high - times * (unit - high)
        rest = tl.where(rest >= size, tl.where(left < 0, left + unit, left), rest)
    return tl.where((a == 0) & (size > 0), a, tl.where(a < 0, -1.0 * rest, rest).to(a.dtype))

def float_floor_mod(a, b):
    r = fmod(a, b)
    return tl.where((r != 0) & ((r < 0) != (b < 0)), r + b, r)

def float_floor_divide(a, b):
    """Dividing what the remainder leaves keeps the quotient in step with it, and near a whole number."""
    a, b = tl.broadcast(a, b)
    r = fmod(a, b)
    near = ((a - r).to(tl.float64) / b.to(tl.float64)).to(a.dtype) - tl.where((r != 0) & ((r < 0) != (b < 0)), 1, 0)
    quotient = tl.floor(near) + tl.where(near - tl.floor(near) > 0.5, 1, 0)
    return tl.where(b == 0, a / b, tl.where(near == 0, a / b * 0, quotient))

def mix_bits(h):
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return h ^ (h >> 16)

def uniform(seed, counter):
    """A hash of two 64-bit integers, as a float in [0, 1)."""
    h = mix_bits(counter.to(tl.uint32) ^ seed.to(tl.uint32))
    high = (counter >> 32).to(tl.uint32) * tl.full([], 0x9E3779B9, tl.uint32)
    h = mix_bits(h + (high ^ (seed >> 32).to(tl.uint32)))
    return (h >> 8).to(tl.float32) * (1 / 16777216)

def from_f8e5m2(bits):
    return (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)

def from_f8e4m3(bits):
    """Shifted into an f16, the value is 256 times too small."""
    wide = bits.to(tl.uint16)
    half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
    return tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256)

def to_f8(x, FRACTION: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """The bits of the nearest 8-bit float, ties to even. A subnormal is rounded by adding a float with its spacing."""
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    rounded = (size + ((1 << (22 - FRACTION)) - 1) + ((size >> (23 - FRACTION)) & 1)) >> (23 - FRACTION)
    normal = tl.minimum(rounded - ((127 - BIAS) << FRACTION), LARGEST)
    subnormal = (tl.abs(x) + (1 << (24 - BIAS - FRACTION))).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x != x, 0x7F, tl.where(size < ((128 - BIAS) << 23), subnormal, normal))
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)

def multiply(a, b):
    return a * b

def greater(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def lesser(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def max_or_nan(x, axis: tl.constexpr):
    """tl.max drops NaN."""
    return tl.reduce(x, axis, greater)

def min_or_nan(x, axis: tl.constexpr):
    """tl.min drops NaN."""
    return tl.reduce(x, axis, lesser)

def moments_add(count, mean, spread, x, live):
    """Welford's step. The spread is the sum of squared distances from the mean."""
    count += tl.where(live, 1, 0)
    distance = tl.where(live, x - mean, 0)
    step = distance / tl.maximum(count, 1)
    return count, mean + step, tl.fma(distance, distance - step, spread)

def moments_fold(count, mean, spread, axis: tl.constexpr):
    total = tl.sum(count, axis)
    centre = tl.sum(count * mean, axis) / tl.maximum(total, 1)
    distance = tl.where(count > 0, mean - tl.expand_dims(centre, axis), 0)
    return total, centre, tl.sum(spread + count * distance * distance, axis)

def moments_merge(count, mean, spread, count_b, mean_b, spread_b):
    share = count_b / tl.maximum(count + count_b, 1)
    distance = mean_b - mean
    return count + count_b, mean + distance * share, spread + spread_b + count * share * distance * distance

def largest(keys, slots, COUNT: tl.constexpr):
    """The largest of distinct keys along the last axis, each in its slot."""
    top = tl.max(keys, -1, keep_dims=True)
    best = tl.where(slots == 0, top, -(2**63))
    for slot in range(1, COUNT):
        top = tl.max(tl.where(keys < top, keys, -(2**63)), -1, keep_dims=True)
        best = tl.where(slots == slot, top, best)
    return best

def admit(best, keys):
    """Each key that beats the least of the best so far takes its place. Those near -2^63 are only padding."""
    top, least = tl.max(keys, -1, keep_dims=True), tl.min(best, -1, keep_dims=True)
    while tl.max(tl.where(top > tl.maximum(least, 4096 - 2**63), 1, 0)) > 0:
        best = tl.where((best == least) & (top > tl.maximum(least, 4096 - 2**63)), top, best)
        top = tl.max(tl.where(keys < top, keys, -(2**63)), -1, keep_dims=True)
        least = tl.min(best, -1, keep_dims=True)
    return best

def finite_or_zero(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0)

def exp_term(x):
    """A term of a sum that is at least 1, beside which neither a subnormal nor a small term's last bits count."""
    return tl.exp2(x * 1.4426950408889634)

def sumexp_merge(peak, total, peak_b, total_b):
    """Each total is a sum of exp(x - peak)."""
    top = greater(peak, peak_b)
    shift = finite_or_zero(top)
    return top, tl.fma(total, exp_term(peak - shift), total_b * exp_term(peak_b - shift))

def sumexp_fold(peak, total, axis: tl.constexpr):
    top = max_or_nan(peak, axis)
    return top, tl.sum(total * exp_term(peak - tl.expand_dims(finite_or_zero(top), axis)), axis)
'''

_USE = re.compile(r"(?<![.\w])\w+(?=\()|(?<=, )\w+(?=\))")  # a call, or the last argument of one, as in tl.reduce
HELPERS = {text[4 : text.index("(")]: text for text in _SOURCE.strip().split("\n\n")}


def needed(names: Iterable[str]) -> list[str]:
    """These functions and those that they use, in a fixed order."""
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += [word for word in _USE.findall(HELPERS[name]) if word in HELPERS]
    return [name for name in HELPERS if name in found]


def source_of(name: str, names: Mapping[str, str]) -> str:
    """A function's text, in a module where it and those that it uses have these names."""
    return _USE.sub(lambda word: names.get(word[0], word[0]), HELPERS[name])
