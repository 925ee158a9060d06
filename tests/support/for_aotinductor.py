"""Takes AOTInductor for an H100 as far as a machine with no GPU can, on fake tensors.

It writes the C++ that would launch the kernels, and each kernel is compiled with the types that Inductor gave it.
"""

import contextlib
import re
from unittest.mock import patch

import executor
import torch
import triton
from inductor_plan import Generated, pretend_h100
from torch._inductor.codegen.wrapper import PythonWrapperCodegen


def generated(model, shapes, dynamic_shapes):
    """The C++ text, the arguments of each launch by its kernel's name, and the PTX of each of the model's kernels."""
    texts, compiled, define = [], [], PythonWrapperCodegen.define_user_defined_triton_kernel

    def stop(graph):
        texts.append(graph.codegen()[0].value)
        raise Generated

    def compiling(wrapper, kernel, *args, **kwargs):
        _, meta, *_ = made = define(wrapper, kernel, *args, **kwargs)
        source = triton.compiler.ASTSource(kernel, meta["signature"], meta["constants"])
        compiled.append(triton.compile(source, options=meta.get("backend_options")).asm["ptx"])
        return made

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        inputs = tuple(torch.empty(shape, dtype=dtype, device="cuda:0") for shape, dtype in shapes)
    with (
        executor.emulated(),
        pretend_h100(),
        torch.no_grad(),
        patch("torch._inductor.graph.GraphLowering.codegen_with_cpp_wrapper", stop),
        patch("torch._dynamo.device_interface.CudaInterface.raise_if_triton_unavailable", lambda *_: None),
        patch.object(PythonWrapperCodegen, "define_user_defined_triton_kernel", compiling),
        torch._inductor.config.patch({"triton.autotune_at_compile_time": False}),
    ):
        program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
        with contextlib.suppress(Generated):
            try:
                torch._inductor.aot_compile(program.module(check_guards=False), inputs)
            except torch._inductor.exc.InductorError as error:
                raise error.inner_exception from None
    return texts[0], dict(re.findall(r"^ +call_(\w+)\((.*)\);", texts[0], re.MULTILINE)), compiled
