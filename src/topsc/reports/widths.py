"""Reads, from a compiled kernel, how many bytes each thread moves at a time in each load and store."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from topsc.codegen.kernel.ir import Store, operands
from topsc.codegen.plan import Launch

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
_COPY = re.compile(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\w+).*!dbg !(\d+)")  # a load of a pipelined loop
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}

LineAndColumn = tuple[int, int]


@dataclass(frozen=True)
class AccessWidth:
    """A `load`, `store` or `add` on a `line` of the kernel. Only the width of a `large` one matters for speed."""

    line: int
    kind: str
    tensor: str
    width: int
    large: bool


def accesses(launch: Launch, asm: Mapping[str, Any]) -> list[AccessWidth]:
    """In the order of the source. There are none if Triton's line information is off."""
    tiles = _tiles(asm["ttir"])
    places = {
        key: (int(line), int(column))
        for key, line, column in re.findall(r"^!(\d+) = !DILocation\(line: (\d+), column: (\d+)", asm["llir"], re.M)
    }
    widths: dict[LineAndColumn, int] = {}
    for lanes, element, key in (found for pattern in _INSTRUCTIONS for found in pattern.findall(asm["llir"])):
        if (place := places.get(key)) in tiles:
            width = int(lanes or 1) * (_BITS.get(element) or int(element.lstrip("i"))) // 8
            widths[place] = min(max(1, width), widths.get(place, WIDEST))
    for size, key in _COPY.findall(asm["llir"]):
        if (place := places.get(key)) in tiles:
            widths[place] = min(int(size, 0), widths.get(place, WIDEST))
    largest = max((size for _, size in tiles.values()), default=0)
    return [
        AccessWidth(place[0], tiles[place][0], tensor, width, tiles[place][1] > _SMALL * largest)
        for place, width in sorted(widths.items())
        for tensor in _tensors(launch, place[0], tiles[place][0])
    ]


def _tiles(ttir: str) -> dict[LineAndColumn, tuple[str, int]]:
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


def _tensors(launch: Launch, line: int, kind: str) -> list[str]:
    """Pieces that differ only in their tensors share a function, so its parameter stands for what each call passes."""
    function, statement = launch.listing.origins[line]
    if isinstance(statement, Store) and kind != "load":
        pointer = statement.tensor
    else:
        pointer = next(x.attribute for root in operands(statement) for x in root.walk() if x.op == "load")
    names = launch.kernel.arguments_of(function).get(pointer) or [pointer]
    return list(dict.fromkeys(re.sub(r"_ptrs?(?=$|_\d+$)", "", name) for name in names))
