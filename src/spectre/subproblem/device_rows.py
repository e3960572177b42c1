"""The rows of a dataset as an accelerator reads them. The models of its folds share them."""

from typing import Any, NamedTuple

from spectre.matrix.device_storage import RowStorage


class DeviceRows(NamedTuple):
    storage: RowStorage
    target: Any
    """A tensor (n, k) of any real dtype. That of the squared loss has the offset subtracted."""
    offset: Any
    """A float64 tensor (n, k), or None."""
