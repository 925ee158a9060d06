"""An exported module's arithmetic on the host. Under a tracer its sizes may be symbolic."""

SOURCE = '''
def _wider(*sizes):
    return next((size for size in sizes if size != 1), 1)


def _count(shape):
    return math.prod(shape)


def _cdiv(a, b):
    return (a + b - 1) // b if b else 0


def _floordiv(a, b):
    return a // b if b else 0


def _mod(a, b):
    return a % b if b else a


def _min(a, b):
    return min(a, b) if type(a) is type(b) is int else torch.sym_min(a, b)


def _max(a, b):
    return max(a, b) if type(a) is type(b) is int else torch.sym_max(a, b)


def _divide(a, b):
    return a / b if isinstance(b, torch.SymFloat) or b else _real("div", a, b)


def _real(name, *arguments):
    """A function of doubles, with IEEE 754's answers in place of Python's exceptions."""
    if name in ("sqrt", "pow") and isinstance(arguments[0], (torch.SymInt, torch.SymFloat)) and arguments[0] > 0:
        return torch.sym_float(arguments[0]) ** (0.5 if name == "sqrt" else arguments[1])
    try:
        return float(getattr(math, name)(*arguments))
    except (AttributeError, OverflowError, ValueError):
        values = [float(argument) for argument in arguments]
        with torch.utils._python_dispatch._disable_current_modes():
            return getattr(torch, name)(*torch.tensor(values, dtype=torch.float64, device="cpu")).item()


def _known(*tests):
    """Whether they all hold, and none depends on a symbolic size: nothing would check a guard on that."""
    return all(test is True for test in tests)
'''
