"""Reads, from a compiled kernel, how many bytes each thread moves at a time in each load and store."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

WIDEST = 16
_SMALL = 1 / 4  # of the kernel's largest tile; those up to this are weights, per-row values and tables
_TILE = re.compile(
    r"tt\.(load|store|atomic_rmw) .*?: \(?(?:tensor<([\dx]+)x)?!tt\.ptr<[a-z]+(\d+)\w*>.* loc\((#loc\d*)\)"
)
_INSTRUCTIONS = [
    re.compile(rf"{pattern}.*!dbg !(\d+)")
    for pattern in (
        r"(?:ld|st|atom|red)\.global[\w.:]*?(?:\.v(\d))?\.(?:noftz\.)?[bfsu]+(\d+)(?:x2)?\b",
        r"(?:load|store) (?:<(\d+) x )?(i\d+|half|bfloat|float|double)\b.*ptr addrspace\(1\)",
        r"buffer\.(?:load|store)\.(?:v(\d+))?[a-z]+(\d+)\(",
    )
]
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}

Place = tuple[int, int]
Pointers = dict[int, dict[str, list[str]]]
"""For each function, by its first line: the names that are passed for each parameter."""


@dataclass(frozen=True)
class Access:
    """A `load`, `store` or `add` on a `line` of the kernel. Only the width of a `large` one matters for speed."""

    line: int
    kind: str
    tensor: str
    width: int
    large: bool


def accesses(source: str, asm: Mapping[str, Any]) -> list[Access]:
    """In the order of the source. There are none if Triton's line information is off."""
    tiles, lines = _tiles(asm["ttir"]), source.split("\n")
    places = {
        key: (int(line), int(column))
        for key, line, column in re.findall(r"^!(\d+) = !DILocation\(line: (\d+), column: (\d+)", asm["llir"], re.M)
    }
    widths: dict[Place, int] = {}
    for lanes, element, key in (found for pattern in _INSTRUCTIONS for found in pattern.findall(asm["llir"])):
        if (place := places.get(key)) in tiles:
            width = int(lanes or 1) * (_BITS.get(element) or int(element.lstrip("i"))) // 8
            widths[place] = min(max(1, width), widths.get(place, WIDEST))
    largest = max((size for _, size in tiles.values()), default=0)
    pointers = _pointers(source)
    return [
        Access(place[0], tiles[place][0], tensor, width, tiles[place][1] > _SMALL * largest)
        for place, width in sorted(widths.items())
        for tensor in _tensors(pointers, lines, place[0])
    ]


def _tiles(ttir: str) -> dict[Place, tuple[str, int]]:
    """The kind of each access and the bytes of its tile, by line and column."""
    locations = dict(re.findall(r"^(#loc\d*) = (.*)", ttir, re.M))
    tiles = {}
    for kind, shape, bits, location in _TILE.findall(ttir):
        while inner := re.search(r"#loc\d*", locations[location]):
            location = inner[0]
        if at := re.search(r":(\d+):(\d+)\)", locations[location]):
            size = math.prod(int(extent) for extent in shape.split("x") if extent) * max(8, int(bits)) // 8
            tiles[int(at[1]), int(at[2])] = (kind.replace("atomic_rmw", "add"), size)
    return tiles


def _tensors(pointers: Pointers, lines: list[str], number: int) -> list[str]:
    """Those behind the pointer that the access starts with, which may be on the next line."""
    text = " ".join(lines[number - 1 : number + 1])
    pointer = re.search(r"tl\.(?:load|store|atomic_add)\(\s*\(?(\w+)", text)
    if pointer is None:
        return [f"line {number}"]
    names = pointers[max(start for start in pointers if start <= number)].get(pointer[1], [pointer[1]])
    return list(dict.fromkeys(re.sub(r"_ptrs?(?=$|_\d+$)", "", name) for name in names))


def _pointers(source: str) -> Pointers:
    """Pieces that differ only in their tensors share a function, so its parameter stands for what each call passes."""
    kernel = ast.parse(source)
    functions = {node.name: node for node in kernel.body if isinstance(node, ast.FunctionDef)}
    pointers: Pointers = {function.lineno: {} for function in functions.values()}
    for call in ast.walk(kernel):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in functions:
            function = functions[call.func.id]
            for parameter, argument in zip(function.args.args, call.args, strict=False):
                if isinstance(argument, ast.Name):
                    pointers[function.lineno].setdefault(parameter.arg, []).append(argument.id)
    return pointers
