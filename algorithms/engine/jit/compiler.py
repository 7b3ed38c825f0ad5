"""Compile kernels on first use, for the types in their annotations, and cache them on disk.

Numba optimizes a function again inside each of its callers, so compilation time grows with the
depth of the call graph. Keep it shallow.
"""

import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_origin

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.experimental import structref
from numba.extending import register_jitable

IS_BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]

# Decorators for the functions that kernels call. An unset `forceinline` is inherited from a caller.
compiled: Any = register_jitable(error_model="numpy", forceinline=False)
inlined: Any = register_jitable(error_model="numpy", forceinline=True)

_KERNELS: list[Kernel] = []
_COMPILATION_LOCK = threading.Lock()


def make_array_type(dtype: Any, ndim: int, readonly: bool = False) -> Any:
    """Return the Numba type of a C-contiguous array with `dtype` and `ndim` axes."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=readonly)


Floats1D = Annotated[np.ndarray, make_array_type(np.float64, 1)]
Floats2D = Annotated[np.ndarray, make_array_type(np.float64, 2)]
Floats3D = Annotated[np.ndarray, make_array_type(np.float64, 3)]
Ints1D = Annotated[np.ndarray, make_array_type(np.int64, 1)]
Ints2D = Annotated[np.ndarray, make_array_type(np.int64, 2)]
Ints3D = Annotated[np.ndarray, make_array_type(np.int64, 3)]
Bytes1D = Annotated[np.ndarray, make_array_type(np.uint8, 1)]
Bytes2D = Annotated[np.ndarray, make_array_type(np.uint8, 2)]
Words1D = Annotated[np.ndarray, make_array_type(np.uint64, 1)]
Words2D = Annotated[np.ndarray, make_array_type(np.uint64, 2)]
# Unsigned indices avoid Numba's check for negative values.
Indices1D = Annotated[np.ndarray, make_array_type(np.uint32, 1)]
Indices2D = Annotated[np.ndarray, make_array_type(np.uint32, 2)]
# The user's arrays are not copied, and may be read-only, as a pandas column is.
ReadOnlyFloats1D = Annotated[np.ndarray, make_array_type(np.float64, 1, readonly=True)]
FeatureMatrix = Annotated[np.ndarray, "float32 or float64, with any strides"]

_MATRIX_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_SCALAR_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def _get_numba_type(hint: Any, matrix_dtype: Any = None) -> Any:
    if hint is FeatureMatrix:
        return types.Array(numba.from_dtype(matrix_dtype), 2, "A", readonly=True)
    if get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    return _SCALAR_TYPES.get(hint) or hint.numba_type


class Kernel:
    """A function that Python calls, compiled for the types in its annotations and no others.

    A function with a `FeatureMatrix` parameter is compiled separately for each dtype it is given.

    Args:
        function: The function to compile.
        hints: Its parameters' annotations, if it has none of its own.
    """

    def __init__(self, function: Any, hints: Sequence[Any] = ()) -> None:
        self._function = function
        self._hints = hints or [
            hint for name, hint in function.__annotations__.items() if name != "return"
        ]
        has_matrix = FeatureMatrix in self._hints
        self._matrix_index = self._hints.index(FeatureMatrix) if has_matrix else None
        self._dispatchers: dict[np.dtype | None, Callable[..., Any]] = {}
        _KERNELS.append(self)

    def __call__(self, *args: Any) -> Any:
        dtype = None if self._matrix_index is None else args[self._matrix_index].dtype
        return (self._dispatchers.get(dtype) or self._compile(dtype))(*args)

    def compile_all(self) -> None:
        """Compile every signature, or load it from the disk cache."""
        for dtype in [None] if self._matrix_index is None else _MATRIX_DTYPES:
            self._compile(dtype)

    def _compile(self, dtype: np.dtype | None) -> Callable[..., Any]:
        with _COMPILATION_LOCK, event.install_listener("numba:compile", _NOTICE):
            if dtype not in self._dispatchers:
                # Numba names cache files after `__qualname__`. Without the digest it would miss an
                # edit to a callee in another file, and a change of NUMBA_BOUNDSCHECK.
                self._function.__qualname__ = f"{self._function.__name__}_{_hash_sources()}"
                _NOTICE.is_cached = is_cached = _is_cache_writable(self._function)
                signature = tuple(_get_numba_type(hint, dtype) for hint in self._hints)
                jit = numba.njit([signature], cache=is_cached, nogil=True, error_model="numpy")
                self._dispatchers[dtype] = jit(self._function)
        return self._dispatchers[dtype]


def warm_up() -> None:
    """Compile every kernel, or load it from the disk cache, so that no later call has to.

    This is only needed before timing: a call otherwise compiles just the kernels that it runs.
    """
    for kernel in _KERNELS:
        kernel.compile_all()


def _is_cache_writable(function: Any) -> bool:
    """Return whether Numba finds a writable cache directory for `function`. Compiles nothing."""
    try:
        numba.njit(cache=True)(function)
    except RuntimeError:
        return False
    return True


@cache
def _hash_sources() -> str:
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return digest[:12] + ("_checked" if IS_BOUNDS_CHECKED else "")


class _CompilationNotice(event.Listener):
    """Prints one message, at the first cache miss of the process."""

    is_printed = False
    is_cached = True

    def on_start(self, _: Any) -> None:
        if self.is_printed:
            return
        self.is_printed = True
        message = "Compiling the tree engine, once: this takes up to half a minute."
        if not self.is_cached:
            message = (
                "Compiling the tree engine, which takes up to half a minute in each process, "
                "because no cache directory is writable. Set NUMBA_CACHE_DIR to compile once."
            )
        print(message, file=sys.stderr)

    def on_end(self, _: Any) -> None:
        pass


_NOTICE = _CompilationNotice()


@structref.register
class _StructType(types.StructRef):
    def __init__(self, fields: Any) -> None:
        super().__init__(fields)
        # The default name lists every field's type, which makes error messages unreadable.
        self.name = f"Struct({', '.join(name for name, _ in fields)})"


class PackedStruct(structref.StructRefProxy):
    """The argument that Python passes for a kernel's `Struct` parameter."""


structref.define_boxing(_StructType, PackedStruct)


class Struct:
    """The base of a dataclass whose fields kernels can read and write.

    It is passed as one reference. Numba would unbox a tuple of arrays at each call, which takes
    longer than growing a small tree.
    """

    numba_type: ClassVar[Any]
    _constructor: ClassVar[Kernel]

    def __init_subclass__(cls) -> None:
        fields = {name: _get_numba_type(hint) for name, hint in cls.__annotations__.items()}
        structref.define_constructor(cls, _StructType, list(fields))

        def create_struct(values: tuple) -> Any:
            return cls(*values)

        create_struct.__name__ = f"create_{cls.__name__}"
        values_hint = Annotated[tuple, types.Tuple(list(fields.values()))]
        cls.numba_type = _StructType(list(fields.items()))
        cls._constructor = Kernel(create_struct, [values_hint])

    def pack(self: Any) -> PackedStruct:
        """Return a kernel argument that shares this object's arrays and copies its scalars."""
        values = (getattr(self, name) for name in type(self).__annotations__)
        return self._constructor(tuple(x.pack() if isinstance(x, Struct) else x for x in values))
