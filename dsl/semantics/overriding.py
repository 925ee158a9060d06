"""Gives some values a gradient of their own, in place of the one that their text would have."""

from __future__ import annotations

from collections.abc import Sequence

from topsc.dsl.ir.algebra import promote, substitute
from topsc.dsl.ir.graph import Custom, Graph, Input, Node, Origin, Output, topological
from topsc.dsl.semantics.context import Context


def formal(context: Context, like: Node) -> Input:
    """A new input for a gradient's graph, such as a result's cotangent."""
    context.formals += 1
    made = Input(f"formal:{context.formals}", like.shape, like.dtype)
    context.open_dtypes[made] = context.is_open(like)
    return made


def with_gradients(
    context: Context, results: Sequence[Node], cotangents: Sequence[Input], gradients: Sequence[tuple[Node, Node]]
) -> list[Node]:
    """The results again. `gradients` has each argument with its gradient, which is made from the `cotangents`."""
    gradients = [(arg, gradient) for arg, gradient in gradients if arg.dtype.is_float]
    args = [arg for arg, _ in gradients]
    read = topological((gradient for _, gradient in gradients), set(args).__contains__)
    args += [node for node in read if isinstance(node, Input) and node not in args and node not in cotangents]
    formals = [formal(context, arg) for arg in args]
    new = substitute((gradient for _, gradient in gradients), dict(zip(args, formals, strict=True)))
    outputs = tuple(
        Output(f"d_{own.name}", promote(new[gradient], own.dtype), like=own.name)
        for own, (_, gradient) in zip(formals, gradients, strict=False)
    )
    inner = [node for node in read if node not in args]
    origins = {new[node]: Origin(None, None, context.hints[node]) for node in inner if node in context.hints}
    origins |= {new[node]: context.origins[node] for node in inner if node in context.origins}
    rule = Graph("backward", (*formals, *cotangents), outputs, origins)
    return [Custom(x, tuple(args), rule, number) if x.dtype.is_float else x for number, x in enumerate(results)]
