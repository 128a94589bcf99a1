"""Guards: checks that the Python state which a traced function could have read is unchanged.

While the function runs, a profile hook collects the code that it executes. The guard then covers
everything that code can reach by name from its globals, closures and arguments. If that includes
an object whose state Python cannot inspect, there is no guard.
"""

import collections
import dis
import enum
import functools
import io
import itertools
import operator
import random
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cuops.autograd.tensor import Tensor
from cuops.core.arrays import collapse_broadcast, is_cupy
from cuops.graph.outer_arrays import list_evaluated_names, reads_device_memory
from cuops.ops.segment.descriptor import Segments

# Past this, checking would cost more than running the function again.
MAX_CHECKS = 2000

# Packages that hold no state on which a recorded program depends.
_STATELESS_PACKAGES = {"cuops", "numpy", "cupy", "cupyx", "cupy_backends", "ml_dtypes", "builtins"}
_STATELESS_PACKAGES |= {"math", "logging", "warnings", "random", "time", "threading", "typing"}
# Code that uses one of these can read any attribute.
_REFLECTIVE_NAMES = {"getattr", "attrgetter", "vars", "globals", "eval", "__dict__", "MATCH_CLASS"}
# Code that uses one of these can read a variable without naming it.
_FRAME_NAMES = {"locals", "f_locals", "f_globals", "__closure__", "__globals__"}
_VALUE_TYPES = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
# Immutable objects, and those whose effects only happen when the Python code runs.
_IDENTITY_TYPES = (
    *(Segments, enum.Enum, np.ufunc, types.EllipsisType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(io.IOBase, itertools.count, type(threading.Lock()), type(threading.RLock())),
    random.Random,
)
_CONTAINER_TYPES = (tuple, list, set, frozenset, collections.deque, dict)
# The attributes through which these built-in types refer to other objects.
_REFERENCE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
}
_TRANSPARENT_TYPES = {object, typing.Generic, types.SimpleNamespace, *_CONTAINER_TYPES}
_TRANSPARENT_TYPES |= {collections.OrderedDict, collections.defaultdict}
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MISSING = object()

type Getter = Callable[[Any], Any]
type Predicate = Callable[[Any], object]


class _OpaqueStateError(Exception):
    pass


class Guard:
    """Each check gets a value from a root or from an earlier check's value, and tests it."""

    def __init__(self, checks: Sequence[tuple[int, Getter, Predicate]]) -> None:
        self._checks = checks

    def is_satisfied(self, roots: Sequence[object]) -> bool:
        values: list[Any] = [roots]
        try:
            for parent, get_value, is_expected in self._checks:
                value = get_value(values[parent])
                if not is_expected(value):
                    return False
                values.append(value)
        except (LookupError, AttributeError, ValueError):  # a name or cell was deleted
            return False
        return True


class GuardRecorder:
    """A context manager around one call. `roots` are the function and its non-array arguments."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self.scopes: dict[types.CodeType, dict[str, Any]] = {}  # executed code, and its globals
        self.names: set[str] = set()  # which that code may use as attributes
        self.evaluated_names: set[str] = set()  # see `list_evaluated_names`
        self.outer_arrays: list[Any] = []  # the CuPy arrays whose values the guard does not cover
        self._has_device_read = False
        self._initial_data: dict[object, Predicate] = {}
        self._is_opaque = False
        self._import_depth = 0

    def __enter__(self) -> None:
        self._previous_hook = sys.getprofile()
        sys.setprofile(self._record_event)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._previous_hook)

    def build_guard(self) -> Guard | None:
        """None if no guard can prove that the function would record the same program again."""
        builder = self._walk_state()
        if builder is None or builder.has_unreached_closure():
            return None
        if builder.outer_arrays and self._has_device_read:
            return None
        self.outer_arrays = builder.outer_arrays
        # An int that the function changes is a counter; any other data that it changes is state.
        for path, value in builder.data.items():
            if path in self._initial_data and not self._initial_data[path](value):
                return None
        return Guard(builder.checks)

    def _record_event(self, frame: types.FrameType, event: str, result: object) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load" and event in ("call", "return"):  # it runs only once
            self._import_depth += 1 if event == "call" else -1
        if event == "return" and is_cupy(result) and frame.f_back:
            self._has_device_read |= frame.f_back.f_code in self.scopes  # it may be an operand
        if event != "call" or self._import_depth or self._is_opaque:
            return
        self._has_device_read |= reads_device_memory(frame)
        if code in self.scopes or self._is_ignored(frame):
            return
        self.scopes[code] = frame.f_globals
        self.names.update(code.co_names, _iterate_strings(code.co_consts))
        self.names.update(instruction.opname for instruction in dis.get_instructions(code))
        self.evaluated_names |= list_evaluated_names(code, frame.f_globals)
        if builder := self._walk_state():
            for path, value in builder.data.items():
                if path not in self._initial_data:
                    self._initial_data[path] = _make_predicate(value)

    def _is_ignored(self, frame: types.FrameType) -> bool:
        package = _get_package(frame.f_globals)
        is_called_by_user = frame.f_back is not None and frame.f_back.f_code in self.scopes
        is_internal = package in sys.stdlib_module_names and not is_called_by_user
        return is_internal or package in _STATELESS_PACKAGES

    def _walk_state(self) -> "_GuardBuilder | None":
        try:
            return None if self._is_opaque else _GuardBuilder(self, self._roots)
        except (_OpaqueStateError, RecursionError):
            self._is_opaque = True
            return None


class _GuardBuilder:
    def __init__(self, recorder: GuardRecorder, roots: Sequence[object]) -> None:
        self._scopes = recorder.scopes
        self._names = frozenset(recorder.names)
        self._is_reflective = not _REFLECTIVE_NAMES.isdisjoint(self._names)
        self._evaluated_names = recorder.evaluated_names
        self.outer_arrays: list[Any] = []
        self._values: list[Any] = [roots]
        self._paths: list[object] = [()]
        self._visited: set[int] = set()
        self._reached_code: set[types.CodeType] = set()
        self.checks: list[tuple[int, Getter, Predicate]] = []
        self.data: dict[object, Any] = {}  # the floats, arrays and tensors, by their path
        for k, root in enumerate(roots):
            # The signature has already compared the roots.
            if not isinstance(root, _VALUE_TYPES):
                self._visit_value(0, k, operator.itemgetter(k), lambda _: True)
        for code, scope in self._scopes.items():
            self._visit_globals(code, scope)

    def has_unreached_closure(self) -> bool:
        """Whether a closure ran that neither the guard reaches nor the traced code created."""
        guarded_code = {
            c for code in self._scopes for c in code.co_consts if type(c) is types.CodeType
        }
        guarded_code |= self._reached_code
        return any(
            {*code.co_freevars} - {"__class__"} for code in self._scopes.keys() - guarded_code
        )

    def _add_check(self, parent: int, key: object, get_value: Getter, predicate: Predicate) -> int:
        if len(self.checks) >= MAX_CHECKS:
            raise _OpaqueStateError
        self.checks.append((parent, get_value, predicate))
        self._values.append(get_value(self._values[parent]))
        self._paths.append((self._paths[parent], key))
        return len(self.checks)

    def _visit_value(
        self, parent: int, key: object, get_value: Getter, predicate: Predicate | None = None
    ) -> None:
        value = get_value(self._values[parent])
        index = self._add_check(parent, key, get_value, predicate or _make_predicate(value))
        if isinstance(value, float | complex | np.inexact | np.ndarray | Tensor):
            self.data[self._paths[index]] = value
        # An object with no weak reference has no identity check, so it is visited on every path.
        if id(value) in self._visited or _is_leaf(value):
            return
        if type(value).__weakrefoffset__:
            self._visited.add(id(value))
        self._visit_referents(index, value)

    def _visit_variable(self, parent: int, key: object, get_value: Getter, name: str) -> None:
        """Visit the global or closure variable `name`."""
        value = get_value(self._values[parent])
        if not is_cupy(value):
            return self._visit_value(parent, key, get_value)
        is_reflective = self._is_reflective or not _FRAME_NAMES.isdisjoint(self._names)
        if is_reflective or name in self._evaluated_names:
            raise _OpaqueStateError
        reference, layout = weakref.ref(value), (value.shape, value.strides)

        def is_expected(array: Any) -> bool:
            return id(array) == id(reference()) and (array.shape, array.strides) == layout

        self._add_check(parent, key, get_value, is_expected)
        self.outer_arrays.append(value)

    def _visit_referents(self, index: int, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            self._visit_attributes(index, {"grad"} & self._names)
        elif kind in _REFERENCE_ATTRIBUTES:
            self._visit_attributes(index, _REFERENCE_ATTRIBUTES[kind])
        elif kind is types.FunctionType:
            self._visit_function(index, value)
        elif isinstance(value, types.ModuleType):
            self._visit_namespace(index, "vars", vars, self._select_names(vars(value)))
        elif isinstance(value, type):
            self._visit_class(index, value)
        elif all(map(_is_transparent, kind.__mro__)):
            self._visit_instance(index, value)
        else:
            raise _OpaqueStateError

    def _visit_function(self, index: int, function: types.FunctionType) -> None:
        if function.__code__ in self._scopes:
            self._reached_code.add(function.__code__)
            defaults = ("__defaults__", "__kwdefaults__")
            self._visit_attributes(index, [name for name in defaults if getattr(function, name)])
            for k, name in enumerate(function.__code__.co_freevars):
                self._visit_variable(index, k, functools.partial(_read_cell, k), name)
        names = self._select_names(vars(function)) | ({"__wrapped__"} & vars(function).keys())
        if names:
            self._visit_namespace(index, "vars", vars, names)

    def _visit_class(self, index: int, cls: type) -> None:
        methods = {
            name
            for name, value in vars(cls).items()
            if getattr(getattr(value, "__func__", value), "__code__", None) in self._scopes
        }
        self._visit_namespace(index, "vars", vars, self._select_names(vars(cls)) | methods)
        for k, base in enumerate(cls.__bases__):
            if not _is_leaf(base):
                self._visit_value(index, k, functools.partial(_get_base, k))

    def _visit_instance(self, index: int, value: Any) -> None:
        if isinstance(value, _CONTAINER_TYPES):
            container = next(kind for kind in _CONTAINER_TYPES if isinstance(value, kind))
            get_items = functools.partial(_list_items, container)
            count = len(get_items(value))
            items = self._add_check(index, "items", get_items, lambda items: len(items) == count)
            for k in range(count):
                self._visit_value(items, k, operator.itemgetter(k))
        if type(value).__dictoffset__:
            self._visit_namespace(index, "vars", vars, self._select_names(vars(value)))
        for cls in type(value).__mro__:
            for name in self._select_names(vars(cls)):
                if type(slot := vars(cls)[name]) is types.MemberDescriptorType:
                    self._visit_value(index, name, functools.partial(_read_slot, slot))
        if not _is_leaf(type(value)):
            self._visit_value(index, "type", type)

    def _visit_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = set()
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                if instruction.argval not in sys.modules:  # a relative import
                    raise _OpaqueStateError
                module = functools.partial(_get_module, instruction.argval)
                self._visit_value(0, instruction.argval, module)
        if not {"globals", "eval"}.isdisjoint(names):
            raise _OpaqueStateError
        for name in sorted(names):
            get_value = functools.partial(_read_global, scope, name)
            self._visit_variable(0, (id(scope), name), get_value, name)

    def _visit_namespace(self, parent: int, key: str, get_vars: Getter, names: set[str]) -> None:
        # A name that is absent now must stay absent, since it would shadow another.
        absent = self._names - get_vars(self._values[parent]).keys()
        size = len(get_vars(self._values[parent])) if self._is_reflective else None
        index = self._add_check(
            parent, key, get_vars, lambda v: v.keys().isdisjoint(absent) and size in (None, len(v))
        )
        for name in sorted(names):
            self._visit_value(index, name, operator.itemgetter(name))

    def _visit_attributes(self, parent: int, names: Iterable[str]) -> None:
        for name in names:
            self._visit_value(parent, name, operator.attrgetter(name))

    def _select_names(self, namespace: Any) -> set[str]:
        if self._is_reflective:
            return {name for name in namespace if not name.startswith("__")}
        return namespace.keys() & self._names


def _make_predicate(expected: Any) -> Predicate:
    """A test for `expected` that keeps neither a tensor nor a user's object alive."""
    kind = type(expected)
    if isinstance(expected, Tensor):
        reference = weakref.ref(expected)
        signature = get_signature(expected)
        return lambda value: value is reference() and get_signature(value) == signature
    if kind is np.ndarray and not expected.dtype.hasobject:
        content = _get_content(expected)
        return lambda value: type(value) is kind and _get_content(value) == content
    if isinstance(expected, float | complex | np.generic):
        text = repr(expected)  # which tells -0.0 from 0.0, and equates NaNs
        return lambda value: value is expected or (type(value) is kind and repr(value) == text)
    if isinstance(expected, _VALUE_TYPES):
        return lambda value: type(value) is kind and value == expected
    if isinstance(expected, types.ModuleType):  # which `sys.modules` keeps alive anyway
        return functools.partial(operator.is_, expected)
    if kind.__weakrefoffset__:
        reference = weakref.ref(expected)
        return lambda value: value is reference() and value is not None
    if _is_leaf(expected):
        return functools.partial(operator.is_, expected)
    return lambda value: type(value) is kind


def get_signature(x: Any) -> tuple[Any, ...]:
    """What a trace assumes of an array or tensor: its shape, dtype and `stop_gradient`."""
    return x.shape, x.dtype, getattr(x, "edge", None) is None


def _is_leaf(value: Any) -> bool:
    if isinstance(value, _VALUE_TYPES) or _is_compared_by_identity(value) or type(value) is object:
        return True
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if isinstance(value, types.ModuleType):
        return _get_package(vars(value)) in _STATELESS_PACKAGES
    if isinstance(value, type):
        is_library_class = value.__module__.partition(".")[0] in _STATELESS_PACKAGES - {"builtins"}
        return is_library_class or bool(value.__flags__ & _IMMUTABLE_TYPE_FLAG)
    # Random generators, and NumPy's functions.
    return type(value).__module__.startswith("numpy.random") or (
        callable(value) and type(value).__module__.partition(".")[0] in ("numpy", "cupy")
    )


def _is_transparent(cls: type) -> bool:
    """Whether instances keep all their state in items, slots and `__dict__`."""
    has_native_state = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    is_python_class = not cls.__flags__ & _IMMUTABLE_TYPE_FLAG and not has_native_state
    return is_python_class or cls in _TRANSPARENT_TYPES


def _iterate_strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _iterate_strings(constant)
        elif isinstance(constant, str):
            yield constant


def _get_package(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _get_content(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, collapse_broadcast(array).tobytes()


def _list_items(container: Any, value: Any) -> list[Any]:
    if container is dict:
        items = value.items() if isinstance(value, collections.OrderedDict) else dict.items(value)
        return [*itertools.chain.from_iterable(items)]
    return [*container.__iter__(value)]


def _read_cell(index: int, function: Any) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _read_slot(slot: Any, instance: object) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return _MISSING


def _read_global(scope: dict[str, Any], name: str, _: object) -> Any:
    return scope.get(name, _MISSING)


def _get_module(name: str, _: object) -> types.ModuleType:
    return sys.modules[name]


def _get_base(index: int, cls: type) -> type:
    return cls.__bases__[index]


def _is_compared_by_identity(value: object) -> bool:
    # Importing `logging` for its class would add a quarter to the time of `import cuops`.
    return isinstance(value, _IDENTITY_TYPES) or type(value).__module__ == "logging"
