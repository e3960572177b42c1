"""A duality gap, bound to the parameters and hyperparameters for which it was computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import numpy as np
from torch import Tensor

from spectre.inputs.tensors import tensor_to_numpy


@dataclass(frozen=True)
class ModelState:
    """The values other than the data that determine a duality gap."""

    parameters: Mapping[str, Tensor]
    hyperparameters: Mapping[str, Any]
    frozen_names: tuple[str, ...]

    def compute_fingerprint(self) -> str:
        """Hash the state in float64, so that lossless dtype and device changes keep the hash."""
        digest = sha256(repr(sorted(self.hyperparameters.items())).encode())
        for _, values in sorted(self.parameters.items()):
            digest.update(tensor_to_numpy(values).astype(np.float64).tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Certificate:
    """A duality gap and the fingerprint of the `ModelState` for which it is valid."""

    gap: float
    fingerprint: str
    frozen_names: tuple[str, ...]
    """The parameters that were constants in the solve."""
    is_reconstructed: bool = False
    """Whether `fingerprint` was computed on loading, from a checkpoint that stored none."""

    @classmethod
    def from_state(cls, gap: float, state: ModelState) -> Self:
        return cls(float(gap), state.compute_fingerprint(), state.frozen_names)

    def get_gap(self, state: ModelState) -> float | None:
        """Return the gap if it is valid for `state`, as it is after freezing more parameters."""
        is_valid = set(self.frozen_names) <= set(state.frozen_names) and (
            self.fingerprint == state.compute_fingerprint()
        )
        return self.gap if is_valid else None

    def to_dict(self) -> dict[str, Any]:
        """Return the checkpoint entry. Its keys are part of the checkpoint format."""
        return {
            "gap": self.gap,
            "fingerprint": self.fingerprint,
            "frozen_names": self.frozen_names,
            "is_reconstructed": self.is_reconstructed,
        }

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        """Build a certificate from a result of `to_dict`."""
        return cls(
            gap=entry["gap"],
            fingerprint=entry["fingerprint"],
            frozen_names=entry["frozen_names"],
            is_reconstructed=entry.get("is_reconstructed", False),
        )
