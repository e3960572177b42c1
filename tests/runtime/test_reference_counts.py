"""An `inner_kernel` counts no references, so it would leak or free an array that changes owner."""

import ast
import re
from pathlib import Path

import spectre

ARRAY_TYPES = re.compile("Array|Matrix|History|Momentum|Iterate|Factor|State")


def test_inner_kernels_neither_return_nor_receive_new_arrays():
    kernels = [
        node
        for file in Path(spectre.__file__).parent.rglob("*.py")
        for node in ast.parse(file.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).endswith("kernel") for decorator in node.decorator_list)
    ]
    allocators = {node.name for node in kernels if ARRAY_TYPES.search(ast.unparse(node.returns))}
    assert "compute_anderson_step" in allocators
    for node in kernels:
        if ast.unparse(node.decorator_list[0]) in ("inner_kernel", "inline_kernel"):
            callees = {
                ast.unparse(call.func).rpartition(".")[2]
                for call in ast.walk(node)
                if isinstance(call, ast.Call)
            }
            assert not ({node.name} | callees) & allocators, node.name
