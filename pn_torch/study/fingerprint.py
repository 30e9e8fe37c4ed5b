"""What a function is made of: its code, and everything that the code can reach.

Equal fingerprints mean the same function, as far as Python can see. Different ones prove nothing.
"""

from __future__ import annotations

import dis
import hashlib
import os
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from multiprocessing.sharedctypes import Synchronized
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

#: The names that lead from a function to one of its parts.
Place: TypeAlias = tuple[str, ...]

# Beyond these sizes a part counts as unreadable, so that a fingerprint stays quick.
_MOST_PARTS, _MOST_ITEMS, _MOST_BYTES, _DEEPEST = 50_000, 10_000, 2**28, 64

# Locks, streams, pools, loggers and random states differ between processes and define no function.
_INERT = (
    *("_io.", "_thread.lock", "_thread.RLock", "threading.", "queue.", "_queue.", "logging."),
    *(f"multiprocessing.{name}." for name in ("synchronize", "queues", "pool", "connection")),
    *("concurrent.futures.thread.", "concurrent.futures.process.", "distributed.client.Client"),
    *("tqdm.", "ipykernel.", "os._Environ", "pn_torch.study."),
    *("random.", "numpy.random.", "torch._C.Generator"),
)
# With these, code can read variables that it does not name.
_DYNAMIC = {"globals", "eval", "exec", "__import__"}
_INSTALLED = {"site-packages", "dist-packages"}
_IMMUTABLE = 1 << 8  # the flag of a type that is written in C
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)


class Part(NamedTuple):
    """One thing that a function holds, without what lies within it.

    Attributes:
        kind: Numbers, lists and files can be a function's own records, which its calls change.
        value: Its text, its checksum or its length. For an alias, where it was seen first.
        reals: The real numbers in it, or their checksum.
    """

    kind: Literal["number", "list", "file", "alias", "unreadable", "other"]
    value: Any
    reals: tuple[str, ...] = ()


class Fingerprint:
    """The parts of a function at one moment. None of it is called or changed.

    Attributes:
        parts: Each part by its place, the nearest first.
        parameters: The tensors among them that require a gradient.
    """

    def __init__(self, function: Any) -> None:
        self.parts: dict[Place, Part] = {}
        self.parameters: list[Tensor] = []
        seen: dict[Any, tuple[Place, Any]] = {}  # holds each object, so that its id stays its own
        queue: deque[tuple[Place, Any]] = deque([((), function)])
        while queue and len(self.parts) + len(queue) < _MOST_PARTS and len(queue[0][0]) < _DEEPEST:
            place, item = queue.popleft()
            key = item if type(item) is _Module else id(item)
            if type(item) not in (*_PLAIN, tuple) and key in seen:
                self.parts[place] = Part("alias", seen[key][0])
                continue
            seen[key] = place, item
            if issubclass(type(item), Tensor) and item.requires_grad:
                self.parameters.append(item)
            try:
                self.parts[place], inner = _open(item)
                queue.extend([((*place, name), value) for name, value in inner])
            except Exception:  # an object may refuse in any way
                self.parts[place] = Part("unreadable", None)
        self.parts.update({place: Part("unreadable", None) for place, _ in queue})

    def changed(self, later: Fingerprint, kinds: Collection[str]) -> set[Place]:
        """The places of these kinds where ``later`` differs."""
        pairs = ((place, part, later.parts.get(place, part)) for place, part in self.parts.items())
        return {place for place, a, b in pairs if a.kind == b.kind and a.kind in kinds and a != b}

    def summary(self, state: Collection[Place]) -> Summary:
        """Checksums of all but the places in ``state``, and what lies within those."""

        def counts(place: Place) -> bool:
            return not state or not any(place[:i] in state for i in range(1, len(place) + 1))

        groups: dict[str, list[Any]] = {}
        reals: set[str] = set()
        whole = True
        for place, part in self.parts.items():
            if counts(place):
                groups.setdefault(place[0] if place else "code", []).append((place, part.value))
                reals.update(part.reals)
                # An object that was first seen within a log is not part of the log.
                hidden = part.kind == "alias" and not counts(part.value[:-1])
                whole = whole and not hidden and part.kind != "unreadable"
                whole = whole and not (part.kind == "list" and part.value > _MOST_ITEMS)
        names = {name: _checksum(group) for name, group in groups.items()}
        digest = _checksum(names) if whole else None
        return Summary(digest, [len(reals), _checksum(sorted(reals))], names)


class Summary(NamedTuple):
    """Checksums of a function.

    Attributes:
        whole: That of all of it, if all could be read.
        reals: The count of its real numbers, arrays and files, and their checksum.
        names: One for each name that it holds or reads.
    """

    whole: str | None
    reals: list[Any]
    names: dict[str, str]


class _Module(NamedTuple):
    """A module as one function sees it: the attributes that its code names."""

    module: ModuleType | None
    names: frozenset[str]


class _File(NamedTuple):
    path: str


_Inner: TypeAlias = Iterable[tuple[str, Any]]


def _open(item: Any) -> tuple[Part, _Inner]:
    """An object's own part, and the objects within it by name."""
    kind = type(item)
    if kind in (int, float):
        return Part("number", repr(item), (repr(item),) * (kind is float)), ()
    if kind is str:  # it may name a variable of the environment, a program or its input
        setting = os.environ.get(item) if item.isidentifier() else None
        return Part("other", (item, setting)), [("file", _File(item))]
    if kind in _PLAIN:
        return Part("other", repr(item)), ()
    if kind is _File:
        return _file(item.path), ()
    if kind in (list, deque, set, frozenset, tuple):
        items = sorted(item, key=repr) if kind in (set, frozenset) else item
        inner = _numbered(items) if len(item) <= _MOST_ITEMS else ()
        return Part("list", len(item)), inner
    if kind in (dict, MappingProxyType):
        if all(type(key) is str for key in item):
            return Part("other", "dict"), list(item.items())
        return _open(list(item.items()))
    if kind is _Module or issubclass(kind, ModuleType):
        return _module(*item) if kind is _Module else _module(item, frozenset(vars(item)))
    if issubclass(kind, type):
        return _class(item)
    if kind is FunctionType:
        return _function(item)
    if kind is MethodType:
        return Part("other", "method"), [("code", item.__func__), ("self", item.__self__)]
    if kind is partial:
        arguments = [*_numbered(item.args, "argument "), *item.keywords.items()]
        return Part("other", "partial"), [("the function", item.func), *arguments]
    if kind in (staticmethod, classmethod, property, cached_property):
        names = "__func__", "fget", "func"
        return Part("other", kind.__name__), [(name, getattr(item, name, None)) for name in names]
    if kind is Synchronized:
        return _open(item.value)
    if issubclass(kind, os.PathLike):
        return _open(os.fspath(item))
    if issubclass(kind, Tensor | np.ndarray | np.generic):
        return _array(item)
    if issubclass(kind, BaseException) or f"{kind.__module__}.{kind.__name__}".startswith(_INERT):
        return Part("other", None), ()
    return _object(item)


def _numbered(items: Iterable[Any], prefix: str = "") -> list[tuple[str, Any]]:
    return [(f"{prefix}{i}", item) for i, item in enumerate(items)]


def _file(path: str) -> Part:
    size = os.path.getsize(path) if os.path.isfile(path) else 0
    if not size:
        return Part("file", None)
    if size > _MOST_BYTES:
        content = repr((size, os.path.getmtime(path)))
    else:
        with open(path, "rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    return Part("file", content, (content,))


def _array(array: Any) -> tuple[Part, _Inner]:
    if array.nbytes > _MOST_BYTES:
        return Part("unreadable", None), ()
    if isinstance(array, Tensor):
        real = array.is_floating_point()
        data = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif array.dtype.hasobject:
        return Part("other", array.shape), _numbered(array.flat)
    else:
        real, data = array.dtype.kind == "f", array.tobytes()
    value = f"{array.dtype} {tuple(array.shape)} {hashlib.sha256(data).hexdigest()}"
    return Part("number" if np.prod(array.shape) == 1 else "other", value, (value,) * real), ()


def _release(name: str | None) -> str | None:
    """The name and date of an installed module, or ``None`` for one of the user's own.

    The date stands for its code, since a simulator may be installed again without a new version.
    """
    top = (name or "").partition(".")[0]
    if top in (*sys.stdlib_module_names, "pn_torch"):
        return name
    if module := sys.modules.get(top):
        file = vars(module).get("__file__")
    else:
        file = getattr(top and find_spec(top), "origin", None)
    if top == "__main__" or not file or not _INSTALLED & set(file.split(os.sep)):
        return None
    return f"{name} {os.path.getmtime(file)}"


def _module(module: ModuleType | None, names: frozenset[str]) -> tuple[Part, _Inner]:
    if module is None:
        return Part("unreadable", None), ()
    release, found = _release(module.__name__), vars(module)
    inner = [(name, found[name]) for name in sorted(names) if name in found and name[:2] != "__"]
    if release:  # of a library only its settings can change
        return Part("other", release), [pair for pair in inner if type(pair[1]) in (*_PLAIN, list)]
    return Part("other", "module"), [(name, _as_seen(value, names)) for name, value in inner]


def _as_seen(value: Any, names: frozenset[str]) -> Any:
    return _Module(value, names) if issubclass(type(value), ModuleType) else value


def _class(kind: type) -> tuple[Part, _Inner]:
    # A class that is made at run time may bear the name of a library that does not have it.
    fixed = kind.__flags__ & _IMMUTABLE
    release = _release(kind.__module__)
    if release and (
        fixed or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    ):
        return Part("other", (release, kind.__qualname__)), ()
    inner = [
        (name, value)
        for name, value in vars(kind).items()
        if name != "_abc_impl" and (name[:2] != "__" or callable(value))
    ]
    return Part("other", "class"), [*inner, ("bases", kind.__bases__)]


def _function(function: FunctionType) -> tuple[Part, _Inner]:
    code, spaces = _read(function.__code__), function.__globals__
    inner = [*vars(function).items(), *(function.__kwdefaults__ or {}).items()]
    inner += _numbered(function.__defaults__ or (), "default ")
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    inner += [(name, cell.cell_contents) for name, cell in cells if CellType() != cell]
    if not (release := _release(spaces.get("__name__"))):
        inner += [(name, spaces[name]) for name in code.globals if name in spaces]
        for name in code.imports:  # the user's own module is unreadable until it is imported
            inner.append((name, _release(name) or _Module(sys.modules.get(name), code.names)))
        inner.append(("its texts and their files", tuple(code.texts)))
    # Names from different scopes may coincide.
    named: dict[str, Any] = {}
    for name, value in inner:
        named[name if name not in named else f"{name} {len(named)}"] = _as_seen(value, code.names)
    dynamic = not release and _DYNAMIC.intersection(code.globals)
    own = Part("unreadable" if dynamic else "other", (release, code.checksum), code.reals)
    return own, named.items()


def _object(item: Any) -> tuple[Part, _Inner]:
    """Its class, its attributes, and whatever else a copy would be made from."""
    attributes = dict(getattr(item, "__dict__", {}))
    recipe = item.__name__ if isinstance(item, np.ufunc) else item.__reduce_ex__(4)
    if isinstance(recipe, str):  # compiled or wrapped code, which is known by its name
        home = getattr(item, "__module__", None) or type(item).__module__
        known = "__wrapped__" in attributes or (_release(home) and " " not in recipe)
        return Part(
            "other" if known else "unreadable", (_release(home), recipe)
        ), attributes.items()
    _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    if _release(type(item).__module__):  # a library knows which of its attributes are caches
        attributes = {}
    if type(state) is dict:
        attributes, state = state | attributes, None
    content = arguments, state, list(items or ()), list(pairs or ())
    inner = [("class", type(item)), *sorted(attributes.items()), ("its content", content)]
    return Part("other", "object"), inner


class _Code(NamedTuple):
    """Code without its comments, docstrings, line numbers and the names of its local variables."""

    checksum: str
    reals: tuple[str, ...]
    texts: list[str]
    globals: list[str]
    imports: list[str]
    names: frozenset[str]


@lru_cache(1024)
def _read(code: CodeType) -> _Code:
    steps = list(_steps(code))

    def operands(*operations: str) -> list[Any]:
        return [operand for operation, operand in steps if operation in operations]

    constants = operands("constant")
    return _Code(
        _checksum(steps),
        tuple(repr(value) for value in constants if type(value) is float),
        [value for value in constants if type(value) is str],
        list(dict.fromkeys(operands("LOAD_GLOBAL", "LOAD_NAME"))),
        list(dict.fromkeys(operands("IMPORT_NAME"))),
        frozenset(operand for _, operand in steps if type(operand) is str),
    )


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """The instructions, with those of nested functions in their places."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    # A caller may name the arguments, which matters if there are several.
    yield "takes", (arguments if len(arguments) > 1 else len(arguments), code.co_exceptiontable)
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasconst:
            yield from _constants(code.co_consts[step.arg or 0])
        else:
            named = step.opcode in dis.hasname or step.opcode in dis.hasfree
            yield step.opname, step.argval if named else step.arg


def _constants(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, CodeType):
        yield from _steps(value)
    elif isinstance(value, tuple | frozenset):
        yield type(value).__name__, len(value)
        for item in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _constants(item)
    else:
        yield "constant", value


def _checksum(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
