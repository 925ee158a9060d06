"""Moves a function's `for` loops into functions of their own.

Dynamo gives up on the whole of a function that has a graph break in a loop, as at each call of a block that is captured
apart. With the loop moved out, it gives up on that alone, and captures the code before and after it.
"""

from __future__ import annotations

import ast
import copy
import dis
import inspect
import linecache
import re
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch._dynamo.resume_execution import ContinueExecutionCache

_LOOP = "_topsc_loop"
_BODY = "_topsc_body"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SCOPE_BOUND = ("locals", "vars", "eval", "exec", "dir")
_CLASS_BOUND = re.compile(r"\bsuper\(\)|(?<![\w.])__\w")  # the method's own frame, and variables that are mangled

_origins: dict[CodeType, CodeType] = {}


def outlined(code: CodeType) -> CodeType | None:
    """Code with the same parameters and effect. None if there is no loop to move, or no source that gives `code`."""
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    if code.co_flags & suspends or _LOOP in code.co_qualname or _BODY in code.co_qualname:
        return None
    # Dynamo tells by its name that a function such as `__init__` or `__setattr__` is not to be traced.
    if code.co_name.startswith("__") or dis.opmap["FOR_ITER"] not in code.co_code[::2]:
        return None
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    function = next((node for node in ast.walk(module) if _defines(node, code)), None)
    if function is None or not any(_outermost_loops(function)):
        return None
    if _compiled(module, code) != code or not set(code.co_names).isdisjoint(_SCOPE_BOUND):
        return None  # the file has changed, or an import hook rewrote it
    _outline(function, code)
    made = _compiled(module, code)
    if made is None or made.co_freevars != code.co_freevars:
        return None
    _origins.update({part: code for part in _within(made) if part.co_name in (_BODY, _LOOP)})
    return made


def origin(code: CodeType) -> CodeType:
    """The function, as the user wrote it, of which the code is a moved loop, the rest, or what follows a break."""
    if (resumed := ContinueExecutionCache.generated_code_metadata.get(code)) is not None:
        code = resumed.code
    return _origins.get(code, code)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, so that the function has its class and its closure. Nothing is run."""
    try:
        whole = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    place = like.co_qualname, like.co_firstlineno
    return next((code for code in _within(whole) if (code.co_qualname, code.co_firstlineno) == place), None)


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)


def _in_scope(root: Any) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(root):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _in_scope(node)


def _can_move(node: ast.For) -> bool:
    stays = (ast.Return, ast.Global, ast.Nonlocal, ast.AnnAssign)
    return not (any(isinstance(part, stays) for part in ast.walk(node)) or _CLASS_BOUND.search(ast.unparse(node)))


def _outline(function: Any, code: CodeType) -> None:
    """The function then only calls a copy of itself, since Dynamo does not trace what stands in for a frame."""
    names = {*code.co_varnames, *code.co_cellvars} - _private(function)
    given = function.args
    parameters = [
        each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg) if each
    ]
    declared = [node for node in _in_scope(function) if isinstance(node, ast.Global | ast.Nonlocal)]

    moving = set(_outermost_loops(function))

    class Mover(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if node not in moving:
                return self.generic_visit(node)
            assigned = _inner_locals(node).intersection(names)
            # An annotation makes a name the function's own, and assigns nothing.
            owned = "".join(f"{name}: ...\n" for name in sorted(assigned))
            shared = f"nonlocal {', '.join(sorted(assigned))}" if assigned else "pass"
            *annotations, loop, call = _parsed(f"{owned}def {_LOOP}(): {shared}\n{_LOOP}()", node)
            loop.body += [*copy.deepcopy(declared), node]
            return [*annotations, loop, call]

    listed = ", ".join(parameters)
    body, call = _parsed(f"def {_BODY}({listed}): pass\nreturn {_BODY}({listed})", function)
    Mover().generic_visit(function)
    body.body, function.body = function.body, [body, call]


def _private(function: Any) -> set[str]:
    """The names that no loop need share: those of one loop alone, and those that are only ever loops' targets.

    Dynamo may refuse a function that shares a variable which has no value yet.
    """
    everywhere, as_targets, private = _words(function), Counter[str](), set()
    for loop in _outermost_loops(function):
        private |= {name for name, count in _words(loop).items() if count == everywhere[name]}
        bound = {
            part.id for part in ast.walk(loop.target) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
        }
        as_targets.update({name: count for name, count in _words(loop.target, *loop.body).items() if name in bound})
    return private | {name for name, count in as_targets.items() if count == everywhere[name]}


def _outermost_loops(root: ast.AST) -> Iterator[ast.For]:
    for node in ast.iter_child_nodes(root):
        if isinstance(node, ast.For):
            yield from [node] * _can_move(node)
        elif not isinstance(node, (*_SCOPES, ast.While)):
            yield from _outermost_loops(node)


def _words(*nodes: ast.AST) -> Counter[str]:
    return Counter(word for node in nodes for word in re.findall(r"\w+", ast.unparse(node)))


def _inner_locals(loop: Any) -> set[str]:
    """The names that a statement assigns, as Python's own compiler finds them."""
    (holder,) = _parsed("def holder(): pass", loop)
    holder.body = [loop]
    code = next(_within(compile(ast.Module([holder], []), "<loop>", "exec", dont_inherit=True)))
    return {*code.co_varnames, *code.co_cellvars}


def _parsed(text: str, place: ast.AST) -> list[Any]:
    statements = ast.parse(text).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
