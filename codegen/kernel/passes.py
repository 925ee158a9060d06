"""Rewrites of the kernel IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from topsc.codegen.kernel.ir import (
    Assignment,
    Expr,
    Function,
    If,
    Loop,
    Statement,
    Statements,
    Store,
    names_read,
    nested,
)


def with_statements(body: Statements, rule: Callable[[Statement], Statement | None]) -> Statements:
    """What `rule` makes of each statement, from the inside out. Those for which it gives None are dropped."""

    def visit(statement: Statement) -> Statement | None:
        match statement:
            case Loop():
                statement = replace(statement, body=with_statements(statement.body, rule))
            case If():
                statement = replace(statement, bodies=tuple(with_statements(each, rule) for each in statement.bodies))
        return rule(statement)

    return tuple(filter(None, map(visit, body)))


def with_expressions(body: Statements, rule: Callable[[Expr], Expr]) -> Statements:
    """What `rule` makes of each expression, from the leaves up."""

    def visit(value: Any) -> Any:
        if isinstance(value, Expr):
            return rule(replace(value, args=visit(value.args)) if value.args else value)
        return tuple(map(visit, value)) if isinstance(value, tuple) else value

    return with_statements(body, lambda each: replace(each, **{key: visit(x) for key, x in vars(each).items()}))


def variables(function: Function) -> set[str]:
    """The names of its parameters, and all that it assigns."""
    found = {parameter.name for parameter in function.parameters}
    for statement in nested(function.body):
        match statement:
            case Assignment(targets):
                found.update(targets)
            case Loop(counter):
                found.add(counter)
    return found


def renamed(function: Function, names: Mapping[str, str]) -> Function:
    """The function with other names for some variables, and for some of the library's functions."""

    def in_expression(x: Expr) -> Expr:
        is_named = x.op in ("name", "function", "load")
        return replace(x, attribute=names[x.attribute]) if is_named and x.attribute in names else x

    def in_statement(statement: Statement) -> Statement:
        match statement:
            case Assignment(targets):
                return replace(statement, targets=tuple(names.get(target, target) for target in targets))
            case Loop(counter):
                return replace(statement, counter=names.get(counter, counter))
            case Store(tensor):
                return replace(statement, tensor=names.get(tensor, tensor))
        return statement

    parameters = tuple(replace(each, name=names.get(each.name, each.name)) for each in function.parameters)
    body = with_statements(with_expressions(function.body, in_expression), in_statement)
    return replace(function, parameters=parameters, body=body)


def without_dead_code(body: Statements) -> Statements:
    """Drops the assignments that nothing reads, such as that of the index of a loop with one step."""
    read: set[str] = set()

    def kept(statement: Statement) -> Statement | None:
        if not isinstance(statement, Assignment) or statement.operator or read.issuperset(statement.targets):
            return statement
        targets = tuple(target if target in read else "_" for target in statement.targets)
        return None if set(targets) == {"_"} else replace(statement, targets=targets)

    while True:
        read = names_read(body)
        assignments = [each for each in nested(body) if isinstance(each, Assignment)]
        read.update(["_"], (each.targets[0] for each in assignments if each.operator))
        if all(read.issuperset(each.targets) for each in assignments):
            return body
        body = with_statements(body, kept)
