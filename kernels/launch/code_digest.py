"""A digest of the code that a function runs, which is the same wherever that code lives.

It covers the function and every definition of its package that it reaches. File names, the definitions'
names and order, comments, docstrings, error messages and the Python release have no part in it.
"""

import ast
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

_ENCODING = 1
_UNENCODED_FIELDS = ("ctx", "kind", "type_comment")
_DISPLAY_METHODS = ("__str__", "__repr__")


@dataclass(frozen=True)
class _Definition:
    module: str
    name: str
    node: ast.stmt


def code_digest(package: str, folder: Path, module: str, function: str) -> str:
    """`folder` holds the source of `package`. Nothing is imported."""
    sources = _Sources(package, folder)
    entry = sources.lookup(module, function)
    if not isinstance(entry, _Definition):
        raise LookupError(f"{module} does not define {function}")
    encoded = [_ENCODING, _Encoder(sources).everything_from(entry)]
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()[:12]


class _Sources:
    """Says what a name stands for: one of the package's definitions, or else a dotted name."""

    def __init__(self, package: str, folder: Path) -> None:
        self._package, self._folder = package, folder
        self._globals: dict[str, dict[str, _Definition | str]] = {}

    def lookup(self, module: str, name: str) -> _Definition | str:
        found = self._globals_of(module).get(name, name)
        if isinstance(found, str) and "." in found:
            return self.member(*found.rsplit(".", 1))
        return found

    def member(self, module: str, name: str) -> _Definition | str:
        is_ours = self._file_of(module) and not self._file_of(f"{module}.{name}")
        return self.lookup(module, name) if is_ours else f"{module}.{name}"

    def _file_of(self, module: str) -> Path | None:
        if not module.startswith(f"{self._package}."):
            return None
        file = self._folder.joinpath(*module.removeprefix(f"{self._package}.").split(".")).with_suffix(".py")
        return file if file.is_file() else None

    def _globals_of(self, module: str) -> dict[str, _Definition | str]:
        if module not in self._globals:
            file = self._file_of(module)
            statements = ast.parse(file.read_bytes()).body if file else []
            self._globals[module] = {
                name: meaning for node in statements for name, meaning in _bindings(module, node).items()
            }
        return self._globals[module]


def _bindings(module: str, node: ast.stmt) -> dict[str, _Definition | str]:
    match node:
        case ast.Import(names):
            return {alias.asname: alias.name for alias in names if alias.asname}
        case ast.ImportFrom(origin, names):
            return {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in names}
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return {name: _Definition(module, name, node)}
    return {name: _Definition(module, name, node) for name in _bound_names(node)}


def _bound_names(node: ast.AST) -> list[str]:
    parts = list(ast.walk(node))
    assigned = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    return assigned + [part.arg for part in parts if isinstance(part, ast.arg)]


class _Encoder:
    """Definitions are numbered as they are first met, and refer to each other by those numbers."""

    def __init__(self, sources: _Sources) -> None:
        self._sources = sources
        self._reached: list[_Definition] = []
        self._attributes: set[str] = set()  # that the reached code reads from any object
        self._module, self._locals = "", set[str]()

    def everything_from(self, entry: _Definition) -> list[object]:
        self._reached, encoded = [entry], list[object]()
        while len(encoded) < len(self._reached):
            encoded.append(self._definition(self._reached[len(encoded)]))
            if len(encoded) == len(self._reached):
                self._reached += self._called_methods()
        return encoded

    def _called_methods(self) -> list[_Definition]:
        methods = [
            _Definition(owner.module, node.name, node)
            for owner in self._reached
            if isinstance(owner.node, ast.ClassDef)
            for node in sorted(_methods(owner.node), key=lambda method: method.name)
            if node.name in self._attributes or (node.name[:2] == "__" and node.name not in _DISPLAY_METHODS)
        ]
        return [method for method in methods if method not in self._reached]

    def _definition(self, definition: _Definition) -> object:
        node = definition.node
        self._module = definition.module
        self._locals = set(_bound_names(node)) if isinstance(node, ast.FunctionDef) else set()
        match node:
            case ast.FunctionDef():
                return self._node([node.decorator_list, node.args, node.body])
            case ast.ClassDef():
                fields = [statement for statement in node.body if statement not in _methods(node)]
                self._locals = {name for field in fields for name in _bound_names(field)}
                return self._node([node.decorator_list, node.bases, fields])
            case ast.Assign() | ast.AnnAssign():
                return [_bound_names(node).index(definition.name), self._node(node.value)]
        return self._node(node)

    def _node(self, node: object) -> object:
        match node:
            case list():
                return [self._node(item) for item in node if not _is_inert(item)]
            case ast.Raise():
                return "Raise"
            case ast.Name() | ast.Attribute() if found := self._resolved(node):
                return self._number(found) if isinstance(found, _Definition) else found
            case ast.Constant(value):
                return [type(value).__name__, str(value)]
            case ast.AST():
                if isinstance(node, ast.Attribute):
                    self._attributes.add(node.attr)
                # Newer Python releases add fields, which are empty in code that an older one can read.
                fields = {
                    name: self._annotation(value) if name in ("annotation", "returns") else self._node(value)
                    for name, value in sorted(ast.iter_fields(node))
                    if name not in _UNENCODED_FIELDS and value not in (None, [])
                }
                return [type(node).__name__, fields]
        return node

    def _annotation(self, node: ast.expr) -> list[object]:
        """Triton acts on `constexpr`, and a class brings its methods. Other types change no result."""
        named = [self._resolved(part) for part in ast.walk(node)]
        classes = [n for n in named if isinstance(n, _Definition) and isinstance(n.node, ast.ClassDef)]
        return [any(str(name).endswith(".constexpr") for name in named), *map(self._number, classes)]

    def _resolved(self, node: ast.AST) -> _Definition | str | None:
        match node:
            case ast.Name(name) if name not in self._locals:
                return self._sources.lookup(self._module, name)
            case ast.Attribute(owner, name):
                module = self._resolved(owner)
                return self._sources.member(module, name) if isinstance(module, str) else None
        return None

    def _number(self, definition: _Definition) -> list[object]:
        if definition not in self._reached:
            self._reached.append(definition)
        return ["definition", self._reached.index(definition)]


def _methods(owner: ast.ClassDef) -> list[ast.FunctionDef]:
    return [node for node in owner.body if isinstance(node, ast.FunctionDef)]


def _is_inert(node: object) -> bool:
    """A docstring."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
