"""What an op's graph depends on beyond its text and its arguments."""

from dataclasses import dataclass

from topsc.dsl.ir.dtypes import DType

DEFAULT_FLOATS = (DType.f32, DType.f64, DType.f16, DType.bf16)
"""What `torch.set_default_dtype` takes."""


@dataclass(frozen=True)
class Settings:
    """`default_float` is PyTorch's default dtype: that of a float result of operands of which no tensor is a float.

    With `always_draws`, a dropout takes a seed even if its `float` parameter is 0 or 1 at the call. Saved programs
    whose recipe names no settings pass one.
    """

    default_float: DType = DType.f32
    always_draws: bool = False


USUAL = Settings()
