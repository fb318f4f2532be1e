"""A program that reads a model's Python files without running them, and prints its remarks.

The model's own Python runs it, since that decides what parses, what is installed and what NumPy
has. So it imports nothing of stubd's.
"""

from __future__ import annotations

import ast
import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

Remark = tuple[int | None, str, bool]  # line, message, whether importing the file would fail

_ADVICE = "Triton has NumPy 1. Change this, or give the model NumPy 1 in a requirements.txt."
_GUARD = re.compile(r"\bAttributeError\b|\b(np|numpy)\.__version__|\bhasattr\((np|numpy),")


def main(files: list[str], code: str, failed_at: int | None, path: list[str]) -> None:
    """`code` is the model.py, and `path` what a stub adds to sys.path.

    `failed_at` is None if the model loads, and else a line of `code` that the load got to, or 0.
    """
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)] + path
    warnings.simplefilter("ignore")
    remarks: list[tuple[str, Remark]] = []
    trees = {}
    for file in files:
        try:
            trees[file] = ast.parse(Path(file).read_bytes())
            compile(trees[file], file, "exec", dont_inherit=True)  # finds a stray `return` too
        except SyntaxError as error:
            remarks.append((file, (error.lineno, f"{type(error).__name__}: {error.msg}", True)))
        except (OSError, ValueError, RecursionError) as error:
            remarks.append((file, (None, f"cannot be read: {error}", False)))
    for file, tree in trees.items():
        remarks += [(file, (line, f"{it} {_ADVICE}", False)) for line, it in _numpy_changes(tree)]
    if code in trees:
        remarks += [(code, each) for each in _missing_execute(trees[code])]
        if failed_at is not None and not any(map(_may_change_the_path, trees.values())):
            remarks += [(code, each) for each in _missing_imports(trees[code], failed_at)]
    print(f"\n{json.dumps(remarks)}")


def _may_change_the_path(tree: ast.Module) -> bool:
    return any(
        (isinstance(node, ast.Import) and any(alias.name == "site" for alias in node.names))
        or (isinstance(node, ast.ImportFrom) and node.module in ("site", "sys"))
        or (isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.path", "sys.modules"))
        for node in ast.walk(tree)
    )


def _missing_execute(tree: ast.Module) -> Iterator[Remark]:
    """Finds a class that cannot have `execute`. As in Triton, such a model still loads."""
    if any(
        getattr(node, field, None) == "execute"
        for node in ast.walk(tree)
        for field in ("name", "asname", "id", "attr", "value")
    ):
        return
    for node in tree.body:
        is_model = isinstance(node, ast.ClassDef) and node.name == "TritonPythonModel"
        if is_model and not any(map(vars(node).get, ("bases", "keywords", "decorator_list"))):
            yield node.lineno, "TritonPythonModel has no `execute`, so every request fails.", False


def _missing_imports(tree: ast.Module, first_line: int) -> Iterator[Remark]:
    """Finds missing packages among the unconditional imports, which are sure to run."""
    for node in (each for each in tree.body if each.lineno >= first_line):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for package in (name.partition(".")[0] for name in names):
            if package not in sys.modules and importlib.util.find_spec(package) is None:
                yield node.lineno, f"ModuleNotFoundError: No module named '{package}'", True


def _numpy_changes(tree: ast.Module) -> Iterator[tuple[int, str]]:
    nodes = list(_unguarded(tree))
    aliases = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
        if alias.name == "numpy"
    }

    def numpy_name(node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            return node.attr
        return None

    put_back = {
        numpy_name(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "numpy" and not node.level:
            for alias in node.names:
                yield from _removal(alias.name, node.lineno) if alias.name != "*" else ()
        elif isinstance(node, ast.Attribute) and numpy_name(node) not in {None, *put_back}:
            yield from _removal(node.attr, node.lineno)
        elif (
            isinstance(node, ast.Call) and numpy_name(node.func) == "array" and _never_copies(node)
        ):
            change = "In NumPy 2, `np.array(..., copy=False)` raises if it has to copy."
            if _numpy_2():
                yield node.lineno, f"{change} Use `np.asarray` instead."


def _unguarded(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node, but for those in code that already allows for either NumPy."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        guards: list[ast.expr] = []
        if isinstance(node, ast.If | ast.IfExp):
            guards = [node.test]
        elif isinstance(node, ast.Try):
            guards = [handler.type for handler in node.handlers if handler.type]
        if not any(_GUARD.search(ast.unparse(guard)) for guard in guards):
            yield node
            waiting += ast.iter_child_nodes(node)


def _never_copies(call: ast.Call) -> bool:
    return "copy=False" in map(ast.unparse, call.keywords)


def _removal(name: str, line: int) -> Iterator[tuple[int, str]]:
    """A remark if NumPy 2 removed `name`, in NumPy's own words, which name the replacement."""
    if (np := _numpy_2()) is None:
        return
    try:
        getattr(np, name)
    except AttributeError as error:
        reason = str(error).partition("\n")[0].strip().rstrip(".")
        is_explained = not reason.startswith("module")
        yield line, f"{reason}." if is_explained else f"NumPy {np.__version__} has no `np.{name}`."


def _numpy_2() -> ModuleType | None:
    import numpy  # most of this program's time, so only for a file that uses it

    return None if numpy.__version__.startswith("1.") else numpy


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_bytes()))
