"""The option `device`, and the choice between an accelerator and the host for some rows."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy import torch

from spectre.inputs.arrays import to_matrix
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.tensors import count_elements, is_accelerator, move_to_host

# The host solves a problem with fewer products of an entry of `X` and an output in less time than
# an accelerator takes to launch the kernels of its solve.
_MIN_DEVICE_COST = 2**22


def validate_device(name: str, value: Any) -> str:
    """Return the name of an available device, with its index if it is a GPU."""
    if str(value) == "cpu":
        return "cpu"
    device_type, separator, index = str(value).partition(":")
    if device_type != "cuda" or (separator and not index.isdigit()):
        raise ValueError(f'{name} must be "cpu", "cuda" or such as "cuda:1", not {value!r}.')
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f'{name} is "{value}", but torch finds {count} CUDA devices. Omit {name}.')
    return f"cuda:{index or torch.cuda.current_device()}"


def should_use_device(cost: float) -> bool:
    return cost >= _MIN_DEVICE_COST


def assign_device(rows: ValidatedRows, requested: str | None) -> ValidatedRows:
    """Assign `rows` to the `requested` device, or by default to that of the input."""
    if (device := requested or rows.metadata.array_spec.device) is None:
        return rows
    return replace(rows, device=device) if is_accelerator(device) else copy_rows_to_host(rows, None)


def reassign_small_rows(rows: ValidatedRows) -> ValidatedRows:
    """Return encoded `rows`, on the host if they are too few for their accelerator."""
    if rows.device is None or should_use_device(count_elements(rows.X) * rows.y.shape[1]):
        return rows
    rows = copy_rows_to_host(rows, None)
    return rows if rows.family.is_quadratic else replace(rows, y=rows.y.astype(np.float64))


def copy_rows_to_host(rows: ValidatedRows, device: str | None) -> ValidatedRows:
    """Return `rows` in the host's memory, to be solved on `device`."""
    X = rows.X if (values := move_to_host(rows.X)) is rows.X else to_matrix(values)
    return replace(rows, X=X, y=move_to_host(rows.y), device=device)
