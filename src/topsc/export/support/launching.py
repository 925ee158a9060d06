"""How an exported module launches a kernel."""

SOURCE = '''
def _is_chip(device, arch):
    """The interpreter passes for any chip."""
    if device.type != "cuda":
        return True
    chip = torch.cuda.get_device_properties(device)
    return arch == (chip.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}")


def _table(entries, dtype, device):
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return torch.tensor(entries, dtype=dtype, device=device)
    table = torch.empty(len(entries), dtype=dtype, device=device)
    for place, entry in enumerate(entries):  # a CUDA graph cannot capture a copy from pageable memory
        table[place].fill_(entry)
    return table


def _addresses(tensors, device):
    if any(tensor is None for tensor in tensors):
        return None
    return _table([tensor.data_ptr() for tensor in tensors], torch.int64, device)


def _launch(kernel, programs, device, /, *arguments, **options):
    options["enable_fp_fusion"] = False  # so a value has the same bits for all its readers
    if _is_traced():
        kernel, arguments = _restated(kernel, arguments, device)
        torch.library.wrap_triton(kernel)[(programs,)](*arguments, **options)
        return
    if not programs or device.type == "meta":
        return
    if programs >= 2**31:
        raise ValueError(f"{kernel.__name__} needs {programs} programs, which is more than a launch holds")
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[(programs,)](*arguments, **options)
    except (RuntimeError, ValueError) as error:
        if device.type == "cpu":
            error.add_note("hint: for CPU tensors, set TRITON_INTERPRET=1 before triton is imported")
        raise


def _interpreted_assert(condition, message):
    """Triton's interpreter skips tl.device_assert."""
    if not condition.handle.data.all():
        raise IndexError(message)


_assert = _interpreted_assert if triton.knobs.runtime.interpret else tl.device_assert


def _interpreted_range(first, end, step, num_stages):
    """Triton's interpreter cannot always count to a tensor."""
    index, is_down = tl.zeros([], tl.int32) + first, isinstance(step, int) and step < 0
    while index > end if is_down else index < end:
        yield index
        index += step


_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range
'''
