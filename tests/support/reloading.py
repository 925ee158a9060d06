"""Prints a graph, loads the text again and runs it."""

from small_graphs import SIZES, run

from topsc.dsl.check.module import load_text
from topsc.dsl.check.spec import TensorType
from topsc.dsl.ir.printer import listing
from topsc.runtime.host.dtypes import DTYPES


def bind(spec, arguments):
    """The op's graph for these arguments, its input tensors and its sizes."""

    def described(value):
        if isinstance(value, list):
            return list(map(described, value))
        return TensorType(tuple(value.shape), DTYPES[value.dtype]) if hasattr(value, "shape") else value

    call = spec.bind({name: described(value) for name, value in arguments.items()})
    given = [(arguments[source.parameter], source.index) for source in call.instance.sources]
    return call.instance.graph, [value if index is None else value[index] for value, index in given], call.values


def run_printed(graph, tensors, values=SIZES):
    printed = listing(graph)
    arguments = dict(zip(printed.tensors, tensors, strict=True))
    arguments |= {name: values[symbol] for name, symbol in printed.numbers.items()}
    return run(*bind(load_text(printed.text).ops[printed.name], arguments))
