"""A numba pipeline that leaves a function's optimization and machine code to its callers.

numba optimizes each function and generates its machine code, and repeats both in every function
above it in the call tree. A function that only kernels call needs neither, which halves the time
of a compilation. This module overrides private methods of numba.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class DeferredCompiler(Compiler):  # type: ignore[misc]
    """Compiles a function to LLVM IR that can be linked into a kernel, but not called."""

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    @property
    def codegen(self) -> Any:
        return _CodegenWithoutGlobals(self._codegen)

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CodegenWithoutGlobals:
    """numba's code generator, for a function whose global variables have no address yet."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        """Skip the environment, which only code that handles Python objects reads."""
