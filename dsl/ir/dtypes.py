"""Element types."""

from enum import Enum


class DType(Enum):
    """An element type. The member's name is its spelling in a spec."""

    bool = ("bool", 1)
    u8 = ("uint8", 1)
    i8 = ("int8", 1)
    i16 = ("int16", 2)
    i32 = ("int32", 4)
    i64 = ("int64", 8)
    f8e4m3 = ("float8_e4m3fn", 1)
    f8e5m2 = ("float8_e5m2", 1)
    f16 = ("float16", 2)
    bf16 = ("bfloat16", 2)
    f32 = ("float32", 4)
    f64 = ("float64", 8)

    def __init__(self, torch_name: str, itemsize: int) -> None:
        self.torch_name = torch_name
        self.itemsize = itemsize
        self.is_float = "float" in torch_name
        self.is_integer = "int" in torch_name

    __hash__ = object.__hash__  # members are singletons, and Enum's own hash runs in Python

    @property
    def wide(self) -> "DType":
        """The type that arithmetic on this one runs in."""
        return DType.f32 if self.is_float and self.itemsize < 4 else self

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__
