"""Statements to the machine's instructions. An opcode, type or modifier that is not listed here is refused."""

import ctypes
import functools
import re
from dataclasses import dataclass

from .errors import Unsupported
from .flow import rejoins
from .native import words
from .parsing import Address, Kernel, Statement

CATEGORIES = [
    "integer",
    "division",
    "float",
    "conversion",
    "special",
    "shared",
    "barrier",
    "global",
    "local",
    "control",
    "move",
]

_WINDOWS = {"global": 0, "shared": 1 << 60, "local": 1 << 61}  # where a space lies among generic addresses
_EXPONENTS = {"f16": 5, "bf16": 8, "f32": 8, "f64": 11, "e4m3": 4, "e5m2": 5}
_TYPE = re.compile(r"(pred|[bus](?:8|16|32|64)|f16|bf16|f32|f64|e4m3|e5m2)(x2)?")
_ROUNDS, _SPACES = "rn rz rm rp ftz", "global shared local"
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_HINT = re.compile(
    r"sync|aligned|m8n8|[vx][1248]|nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+|noftz|weak|volatile|relaxed|acquire|release|"
    r"acq_rel|sc|cta|gl|gpu|sys"
)
"""Modifiers that change no value, where CTAs run one at a time."""

_FORMS = {  # opcodes: their category, if the type does not decide it, and their modifiers
    "add sub": ("", f"{_ROUNDS} cc"),
    "mul mad": ("", f"{_ROUNDS} lo hi wide cc"),
    "addc subc madc": ("", "lo hi cc"),
    "fma": ("", f"{_ROUNDS} sat relu"),
    "min max": ("", "ftz nan relu"),
    "abs neg copysign": ("", "ftz"),
    "and or xor not lop3 shl shr bfe bfi brev clz popc prmt selp": ("integer", ""),
    "bfind": ("", "shiftamt"),
    "shf": ("", "l r wrap clamp"),
    "setp": ("", "eq ne lt le gt ge equ neu ltu leu gtu geu num nan ftz and or xor"),
    "testp": ("", "finite infinite number notanumber"),
    "div rem rcp sqrt rsqrt ex2 lg2 sin cos tanh": ("special", f"{_ROUNDS} approx full"),
    "cvt": ("conversion", f"{_ROUNDS} rni rzi rmi rpi sat satfinite relu"),
    "mov": ("move", ""),
    "shfl": ("shared", "up down bfly idx"),
    "redux": ("shared", "add min max and or xor"),
    "vote": ("shared", "all any ballot"),
    "ldmatrix stmatrix": ("shared", "shared trans"),
    "ld st": ("global", _SPACES),
    "atom": ("global", f"{_SPACES} add min max and or xor exch cas"),
    "cp": ("global", ""),
    "commit wait": ("control", ""),
    "bar nop": ("barrier", ""),
    "bra exit trap assert": ("control", ""),
}
_OPCODES = {op: (category, set(allowed.split())) for ops, (category, allowed) in _FORMS.items() for op in ops.split()}
_WITHOUT_RESULT = {"cp", "commit", "wait", "st", "stmatrix", "bar", "nop", "bra", "exit", "trap", "assert"}


class Type(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("bits", "exponent", "is_signed", "count"))


class Instruction(ctypes.Structure):
    _fields_ = (
        ("offset", ctypes.c_int64),
        ("shared_offset", ctypes.c_int64),
        ("type", Type),
        ("source_type", Type),
        *(
            (name, ctypes.c_int32)
            for name in ["op", "category", "guard", "negated", "address", "target", "rejoin", "results", "sources"]
        ),
        ("d", ctypes.c_int32 * 8),
        ("s", ctypes.c_int32 * 8),
        ("has", ctypes.c_uint8 * 128),
    )


@dataclass(frozen=True)
class Program:
    kernel: Kernel
    code: ctypes.Array[Instruction]


def decode(kernel: Kernel) -> Program:
    code = (Instruction * len(kernel.statements))()
    meetings = rejoins(kernel)
    for at, statement in enumerate(kernel.statements):
        opcode, operands = _plain(statement, kernel)
        code[at] = _template(opcode)
        each = code[at]
        each.guard, each.negated = statement.guard, statement.negated
        each.target, each.rejoin = kernel.labels.get(statement.label, -1), meetings.get(at, -1)
        if statement.opcode.startswith(("param", "cvta")):
            each.category = CATEGORIES.index("move")
        if opcode == "cp":
            each.shared_offset, operands = operands[0].offset, [[operands[0].register], *operands[1:]]
        vectors = [operand for operand in operands if isinstance(operand, list)]
        results = [] if opcode.split(".")[0] in _WITHOUT_RESULT else vectors.pop(0)
        sources = [register for vector in vectors for register in vector]
        each.results, each.sources = len(results), len(sources)
        each.d[: len(results)], each.s[: len(sources)] = results, sources
        for operand in operands:
            if isinstance(operand, Address):
                each.address, each.offset = operand.register, operand.offset
    return Program(kernel, code)


def _plain(statement: Statement, kernel: Kernel) -> tuple[str, list[Address | list[int]]]:
    """Spells a statement with the machine's smaller set of opcodes."""

    def new(value: int) -> int:
        kernel.registers.append(value)
        return len(kernel.registers) - 1

    opcode = statement.opcode.replace("shared::cta", "shared")
    operands = statement.operands[:-1] if "cache_hint" in opcode else statement.operands
    match opcode.split("."):
        case ["param", kind]:
            return f"cvt.{kind}.{kind}" if kind[0] in "su" else f"mov.{kind}", operands
        case ["cvta", *to, space, "u64"] if space in _WINDOWS:
            return "sub.u64" if to else "add.u64", [*operands, [new(_WINDOWS[space])]]
        case ["cp", "async", "ca" | "cg", "shared", "global", *_]:
            return "cp", operands
        case ["cp", "async", "commit_group" | "wait_group" as action]:
            return action.removesuffix("_group"), operands
        case ["createpolicy", *_]:
            return "mov.b64", [operands[0], [new(0)]]
        case ["red", *rest] if isinstance(operands[1], list):
            return ".".join(["atom", *rest]), [[new(0) for _ in operands[1]], *operands]
        case ["bar", "warp", "sync"] | ["membar" | "fence", *_]:
            return "nop", []
        case ["bar" | "barrier", *rest] if len(operands) == 1:
            return ".".join(["bar", *rest]), []
        case ["bar" | "barrier", *_]:
            raise Unsupported(f"a barrier for part of a CTA: {statement.text}")
        case ["setp", test, *rest]:
            return ".".join(["setp", _UNSIGNED.get(test, test), *rest]), operands
    return opcode, operands


def _type(name: str, packed: str | None) -> Type:
    bits = 1 if name == "pred" else 8 if name[0] == "e" else int(name.lstrip("bfsu"))
    return Type(bits, _EXPONENTS.get(name, 0), name[0] == "s", 2 if packed else 1)


@functools.cache
def _template(opcode: str) -> Instruction:
    op, *parts = opcode.split(".")
    types = [_type(*match.groups()) for part in parts if (match := _TYPE.fullmatch(part))]
    modifiers = {part.lower() for part in parts if not _TYPE.fullmatch(part) and not _HINT.fullmatch(part)}
    if op not in _OPCODES or not modifiers <= _OPCODES[op][1] or len(types) > 1 + (op == "cvt"):
        raise Unsupported(f"the instruction {opcode}")
    floats, category = any(each.exponent for each in types), _OPCODES[op][0]
    if not category or (op == "cvt" and not floats):
        category = "float" if floats else "integer"
    elif category == "special" and not floats:
        category = "division"
    elif category == "global":
        category = next(iter(modifiers & {"shared", "local"}), "global")
    instruction = Instruction(op=words()[op], category=CATEGORIES.index(category))
    if types:
        instruction.type, instruction.source_type = types[0], types[-1]
    for modifier in modifiers:
        instruction.has[words()[modifier]] = 1
    instruction.has[words()["strong"]] = not {"relaxed", "acquire", "release"}.isdisjoint(parts)
    return instruction
