"""What an exported module checks its arguments with."""

SOURCE = '''
_FLOATS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


_DTYPES = {
    torch.bool: "bool", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3", torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64",
}


def _tensor(what, value, rank=None, more=False):
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{what} must be a strided tensor, not {type(value).__name__}")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not _stands_in(value):
        raise TypeError(f"{what} is a {type(value).__name__}, whose memory a kernel cannot read; pass a plain tensor")
    if rank is not None and (value.ndim < rank if more else value.ndim != rank):
        raise ValueError(f"{what} must have rank {rank}{' or more' * more}, but its shape is {list(value.shape)}")
    return value.resolve_neg()


def _tensors(what, value, rank=None, more=False):
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{what} must be a list or tuple of tensors, not {type(value).__name__}")
    return [_tensor(f"{what}[{index}]", item, rank, more) for index, item in enumerate(value)]


def _scalar(value):
    """Dynamo hands on a NumPy scalar that it made as an array."""
    return value[()] if type(value).__name__ == "ndarray" else value


def _int(what, value):
    if isinstance(value := _scalar(value), torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{what} does not fit in 64 bits")
    return int(value)


def _ints(what, value, or_one=False):
    if or_one and isinstance(value, (numbers.Integral, torch.SymInt)):
        return _int(what, value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(f"{what} must be a list of ints, not {type(value).__name__}")
    return [_int(f"{what}[{index}]", item) for index, item in enumerate(value)]


def _float(what, value):
    if isinstance(value := _scalar(value), bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    return float(value)


def _typed(what, value, kind):
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _device(op, *arguments):
    tensors = [item for value in arguments for item in (value if isinstance(value, list) else [value])]
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor is not None))
    if len(devices) > 1:
        raise ValueError(f"{op}: the tensors must be on one device, but are on {devices[0]} and {devices[1]}")
    return devices[0] if devices else torch.empty(0).device


def _shape(what, value, declared, shape):
    """In `shape`, None is any size and a tuple is a choice."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            _shape(f"{what}[{index}]", item, declared, shape)
    elif value.shape != shape:
        choices = [size if isinstance(size, tuple) else (size,) for size in shape]
        if value.ndim != len(shape) or not all(None in c or n in c for n, c in zip(value.shape, choices, strict=True)):
            wanted = ", ".join("|".join("_" if size is None else str(size) for size in c) for c in choices)
            raise ValueError(f"{what} is declared {declared}, so it must be [{wanted}], but is {list(value.shape)}")


def _dtype(what, value, dtype):
    for item in value if isinstance(value, list) else [value]:
        if item.dtype != dtype:
            raise ValueError(f"{what} must have dtype {dtype}, but has {item.dtype}")


def _writable(what, value):
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(item, torch.Tensor) and item.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{what} is written in place, so it cannot carry a gradient; use torch.no_grad()")
        if isinstance(item, torch.Tensor) and item.is_neg():
            raise ValueError(f"{what} is written in place, but its elements are negated")


def _reach(tensor, period=0):
    """The bytes that it spans, leaving out the axes whose strides are multiples of a period."""
    steps = zip(tensor.shape, (stride * tensor.itemsize for stride in tensor.stride()), strict=True)
    return tensor.itemsize + sum((size - 1) * step for size, step in steps if not period or step % period)


def _changing(op, changed, others):
    """Refuses tensors that may overlap one that is written, and tells autograd of the writing."""
    if _is_traced():
        return
    for name, x in changed.items():
        reach = 0
        for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
            if size > 1 and stride <= reach and x.numel():
                raise ValueError(f"{op}: {name} is written in place, but its elements overlap each other")
            reach += stride * (size - 1)
    earlier, tensors = [], {name: x for name, x in (changed | others).items() if x.numel() and not x.is_meta}
    for name, x in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        earlier = [other for other in earlier if tensors[other].data_ptr() + _reach(tensors[other]) > x.data_ptr()]
        for other in (other for other in earlier if name in changed or other in changed):
            distance = x.data_ptr() - tensors[other].data_ptr()
            periods = (stride * x.itemsize for stride in x.stride() if stride)
            if not any(_reach(tensors[other], p) <= distance % p <= p - _reach(x, p) for p in periods):
                raise ValueError(f"{op}: {name} overlaps {other}")
        earlier.append(name)
    torch.autograd.graph.increment_version(list(changed.values()))


def _broken(condition, values):
    found = ", ".join(f"{name} = {value}" for name, value in values.items())
    return ValueError(condition + (f", but {found}" if found else ""))


def _word(value):
    """An argument as the command line spells it."""
    if isinstance(value, torch.Tensor):
        return _word([value])
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return f"{_word(value[0].dtype)}[{','.join('x'.join(map(str, item.shape)) for item in value)}]"
    return str(_DTYPES.get(value, value) if isinstance(value, torch.dtype) else value).replace(" ", "")


def _not_exported(op, served, arguments):
    words = " ".join(f"{name}={_word(value)}" for name, value in arguments.items())
    return NotImplementedError(
        f"{op}: this module has no kernels for such a call; it serves {served}\\n"
        f'hint: run topsc again, and add --also "{op} {words}"'
    )


def _are_floats(*dtypes):
    """Whether they are all one of the three dtypes whose arithmetic runs in f32."""
    return dtypes[0] in _FLOATS and len(set(dtypes)) == 1


def _are_constants(*tensors):
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _common(*dtypes):
    return dtypes[0] if len(set(dtypes)) == 1 else torch.float32
'''
