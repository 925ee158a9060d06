"""How an exported module's ops become PyTorch's.

A tracer meets two kinds of op. The outer one has the op's signature, and decomposes into checks, autograd and views.
The inner one is a pass's launches, with new tensors as results, so that a plan is chosen only when the graph runs.
"""

SOURCE = '''
def _is_traced():
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _is_functionalised():
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def _is_faked():
    """Whether only the shapes of a pass's results are wanted. Choosing its kernels would then guard on sizes."""
    return _is_traced() and not _is_functionalised()


def _stands_in(tensor):
    """Whether a tracer put it in place of a plain tensor."""
    kinds = (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
    return isinstance(tensor, kinds) and (_is_traced() or _is_functionalised())


def _namespace():
    """It follows this file's text, so neither another module nor a compiler's cache mistakes one op for another."""
    import hashlib
    import inspect

    lines, _ = inspect.findsource(_namespace)
    return "topsc_" + hashlib.sha256("".join(lines).encode()).hexdigest()[:16]


_OPS = getattr(torch.ops, _namespace())


def _define_op(name, function, schema):
    if not hasattr(_OPS, name):
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.maybe_aliasing_or_mutating)
        torch.library.define(f"{_OPS.name}::{name}", schema, tags=tags)
        torch.library.impl(f"{_OPS.name}::{name}", "CompositeImplicitAutograd", function)
    return getattr(_OPS, name).default


def _are_plain(*values):
    """Whether an op can take these as numbers. To Dynamo a NumPy scalar is an array, which needs a graph break."""
    items = [item for value in values for item in (value if isinstance(value, (list, tuple, range)) else [value])]
    return all(item is None or isinstance(item, (numbers.Real, torch.SymInt, torch.SymFloat)) for item in items)


def _static(value):
    """An int or a list of ints. A schema has no type for that which takes a symbolic one."""
    import operator

    if isinstance(value, (list, tuple, range)):
        return [_static(item) for item in value]
    return value if value is None or isinstance(value, bool) else operator.index(value)


@torch.compiler.disable
def _run(launcher, *arguments):
    """Calls a pass's launcher; through its op if anything watches PyTorch's ops."""
    if not torch._C._len_torch_dispatch_stack():
        return launcher(*arguments)
    changed, tensors, sizes, floats, kinds = [], [], [], [], []
    for value in arguments:
        if len(changed) < launcher.changes:
            # PyTorch would make a view of a written tensor again at a wrong offset, so it gets the base.
            base = getattr(value, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else value._base
            if base is not None and base.dtype == value.dtype and _is_functionalised():
                sizes += [*value.shape, *value.stride(), int(value.storage_offset() - base.storage_offset())]
                kinds.append(f"view:{value.ndim}")
                changed.append(base)
            else:
                kinds.append("changed")
                changed.append(value)
        elif isinstance(value, torch.device):
            kinds.append("device")
            device = value
        elif value is None or isinstance(value, (bool, torch.dtype)):
            kinds.append(str(value))
        elif isinstance(value, (list, tuple)):
            kinds.append(f"sizes:{len(value)}")
            sizes += value
        else:
            kinds.append("tensor" if torch.is_tensor(value) else "float" if isinstance(value, float) else "size")
            {"tensor": tensors, "float": floats, "size": sizes}[kinds[-1]].append(value)
    return launcher.op(" ".join(kinds), tensors, sizes, floats, changed or device)


def _unpacked(kinds, tensors, sizes, floats, last):
    """A launcher's arguments, from those of its op. The last is the tensors that it writes, or else the device."""
    changed, device = ([], last) if isinstance(last, torch.device) else (last, last[0].device)
    # A compiler may have dropped the clone that kept a tensor apart from what is written.
    if changed and not _is_traced():
        written = {tensor.untyped_storage().data_ptr() for tensor in changed}
        tensors = [x.clone() if x.untyped_storage().data_ptr() in written else x for x in tensors]
    given = {"changed": iter(changed), "tensor": iter(tensors), "size": iter(sizes), "float": iter(floats)}
    constants = {"device": device, "None": None, "True": True, "False": False}
    for word in kinds.split():
        kind, _, count = word.partition(":")
        if kind == "view":
            base = next(given["changed"])
            shape, strides = ([next(given["size"]) for _ in range(int(count))] for _ in range(2))
            yield base.as_strided(shape, strides, base.storage_offset() + next(given["size"]))
        elif kind == "sizes":
            yield [next(given["size"]) for _ in range(int(count))]
        elif kind in given:
            yield next(given[kind])
        else:
            yield constants[kind] if kind in constants else getattr(torch, kind.removeprefix("torch."))


def _wants_kernels():
    """Whether the graph is for AOTInductor, or for an exported program that is to hold Triton's kernels."""
    import torch._inductor.virtualized

    is_ahead = torch._inductor.virtualized.V.aot_compilation is True or torch.compiler.is_exporting()
    return is_ahead and torch._functorch.config.decompose_custom_triton_ops and not triton.knobs.runtime.interpret


def _restated(kernel, arguments, device):
    """Inductor picks its own types for scalars, and has none for a symbolic float. So a copy restates them."""
    lines, arguments = "", list(arguments)
    for place, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        dtype = kernel.fn.__annotations__.get(name, tl.float32)
        if isinstance(value, torch.SymFloat):
            arguments[place] = torch.full((1,), value, dtype=torch.float64, device=device)
            lines += f"    {name} = tl.load({name}).to(tl.{dtype.codegen_name()})\\n"
        elif isinstance(value, float) or dtype == tl.int64:
            lines += f"    {name} = tl.cast({name}, tl.{dtype.codegen_name()})\\n"
    copy = triton.jit(kernel.fn)
    copy._unsafe_update_src(copy.src.replace("):\\n", "):\\n" + lines, 1))
    return copy, arguments


@triton.jit
def _hold(written_ptr, read_ptr):
    """It runs on no programs. Inductor would drop a clone of a written tensor, unless something reads it later."""
    tl.store(written_ptr, tl.load(read_ptr))


def _read_before_writing(op):
    """Inductor would work out what it has deferred of a tensor's readers only after the op had written that tensor."""
    import sys

    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return
    lowering.make_fallback(op, layout_constraint=lowering.constrain_to_fake_tensors)
    call = lowering.lowerings[op]

    def lower(*packed, **keywords):
        for tensor in keywords.get("changed") or packed[-1]:
            tensor.realize()
            lowering.V.graph.mark_buffer_mutated(tensor.get_name())
        return call(*packed, **keywords)

    lowering.lowerings[op] = lower


def _protect_readers(op, packed, is_written_out):
    """Keeps Inductor from reading a tensor that the op has written in place of what it held before."""
    if not is_written_out:
        return _read_before_writing(op)
    written = {tensor.dtype: tensor for tensor in packed[-1]}
    for tensor in (tensor for tensor in packed[1] if tensor.dtype in written):
        torch.library.wrap_triton(_hold)[(0,)](written[tensor.dtype], tensor)


def _define_pass(name, launcher, results, has_tables=False, changes=0, protect=lambda *_: None):
    """The launcher writes its first `changes` arguments. No graph can hold a table of addresses."""

    def run(*packed):
        return launcher(*_unpacked(*packed))

    def show_kernels(mode, op, types, packed, keywords):
        if has_tables or not _wants_kernels():
            protect(op, packed, False)
            return mode.__torch_dispatch__(op, types, packed, keywords)
        with mode:
            made = run(*packed)
            protect(op, packed, True)
        return made

    if not hasattr(_OPS, name):
        last, made = "Tensor(a!)[] changed" if changes else "Device device", ", ".join(["Tensor"] * results)
        schema = f"(str kinds, Tensor[] tensors, SymInt[] sizes, float[] floats, {last}) -> ({made})"
        op = torch.library.custom_op(f"{_OPS.name}::{name}", run, mutates_args=["changed"][:changes], schema=schema)
        op.register_fake(run)
        op.register_torch_dispatch(torch._subclasses.functional_tensor.FunctionalTensorMode, show_kernels)
    launcher.op, launcher.changes = getattr(_OPS, name).default, changes
'''
