"""The correspondence between topsc's element types and PyTorch's."""

import torch

from topsc.dsl.ir.dtypes import DType

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.torch_name) for dtype in DType}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
