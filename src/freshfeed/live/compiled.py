"""How the kernels of the live state and of the funnel are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile without reference counts, which would cost more than the work of most calls. It cannot allocate."""
    options: dict[str, Any] = {"cache": True, "nogil": True, "_nrt": False, "error_model": "numpy"}
    return cast(_Function, njit(**options)(function))


def view_kernel(function: _Function) -> _Function:
    """A kernel that returns part of an array. That takes reference counts, unless it is inlined into another kernel."""
    return cast(_Function, njit(cache=True, nogil=True, error_model="numpy", inline="always")(function))


def _prefetch(_: Any, array: Any, index: Any) -> tuple[Any, Callable[..., None]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], shape)
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, to keep, as data

    return types.void(array, types.int64), generate


# In a kernel, `prefetch(array, index)` starts to load an element. In a large catalogue nearly every record is a cache
# miss, and misses that overlap cost a fraction of those that wait for each other.
prefetch = cast(Callable[[Any, int], None], intrinsic(_prefetch))
