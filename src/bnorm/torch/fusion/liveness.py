"""Liveness analysis: which variables a piece of code reads, and which are read after it."""

import ast
from collections import Counter


def reads(node: ast.AST) -> Counter[str]:
    """Count how often the node reads each name, at the most."""
    if isinstance(node, ast.Name):
        return Counter([] if isinstance(node.ctx, ast.Store) else [node.id])
    if isinstance(node, ast.IfExp):
        return reads(node.test) + (reads(node.body) | reads(node.orelse))
    counts = sum(map(reads, ast.iter_child_nodes(node)), Counter[str]())
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        counts[node.target.id] += 1
    return counts


def assigned_name(statement: ast.stmt) -> str | None:
    """Return the target of `name = ...` or `name += ...`, or None for any other statement."""
    match statement:
        case (
            ast.Assign(targets=[ast.Name(id=name)])
            | ast.AugAssign(target=ast.Name(id=name), op=ast.Add())
        ):
            return name
    return None


def is_plain_loop(statement: ast.stmt) -> bool:
    """Whether the statement is a `for` loop without `break`, `continue` or `else`."""
    jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
    return isinstance(statement, ast.For) and not statement.orelse and not jumps


def live_in_loop(loop: ast.For, after: set[str]) -> set[str]:
    """Return the names that are live at the end of a loop's body, given those live after it."""
    return after | live_before(loop.body, after) | set(reads(loop.target))


def live_before(statements: list[ast.stmt], after: set[str]) -> set[str]:
    """The names whose values may be read, by the statements or by what follows them."""
    live = set(after)
    for statement in reversed(statements):
        if isinstance(statement, ast.Return):
            live = set(reads(statement))
        elif isinstance(statement, ast.If):
            sides = live_before(statement.body, live) | live_before(statement.orelse, live)
            live = sides | set(reads(statement.test))
        elif isinstance(statement, ast.For) and is_plain_loop(statement):
            live = live_in_loop(statement, live) | set(reads(statement.iter))
        else:
            live = live - {assigned_name(statement)} | set(reads(statement))
    return live
