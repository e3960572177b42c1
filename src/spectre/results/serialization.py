"""The file format of a saved fit: a zip of `header.json` and NumPy arrays, with no pickle."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from spectre.families.baseline_hazard import BaselineHazard
from spectre.families.factory import create_family
from spectre.inputs.feature_groups import FeatureGroups
from spectre.inputs.rows import TargetSpec

FORMAT_VERSION = 2
# A header lists under "requires" the optional keys that change its predictions. A reader rejects a
# file that requires a key which is not in this set, and ignores every other unknown key.
_SUPPORTED_KEYS = frozenset({"family", "has_offset"})
_HEADER_NAME = "header.json"

type FilePath = str | os.PathLike[str]


class _UnsupportedFormatError(ValueError):
    """The file needs a newer version of Spectre."""


def write_archive(stream: IO[bytes], header: dict[str, Any], arrays: dict[str, Any]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        text = json.dumps({"spectre_fit": FORMAT_VERSION, "requires": [], **header}, indent=1)
        archive.writestr(zipfile.ZipInfo(_HEADER_NAME), text, zipfile.ZIP_DEFLATED)
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def write_target(
    spec: TargetSpec, baseline: BaselineHazard | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header entries and the arrays that `read_target` reads."""
    header: dict[str, Any] = {}
    if not spec.family.is_quadratic:
        header["family"] = spec.family.to_options()
    if spec.has_offset:
        header["has_offset"] = True
    arrays = {"classes": spec.classes, "strata": spec.strata}
    if baseline is not None:
        arrays["hazard_times"], arrays["hazard_strata"] = baseline.times, baseline.strata
        arrays["log_hazards"] = baseline.log_hazards
    arrays = {name: values for name, values in arrays.items() if values is not None}
    return header | {"requires": list(header)}, arrays


def read_target(saved: dict[str, Any]) -> tuple[TargetSpec, BaselineHazard | None]:
    """Return the target of a result of `open_archive`, and the baseline hazard of a Cox fit."""
    family = create_family(**saved.get("family", {"family": "gaussian"}))
    classes = saved["classes"] if family.is_classification else None
    if classes is not None and len(classes) != (
        len(saved["coef"]) if family.couples_outputs else 2
    ):
        raise ValueError("the classes do not match the coefficients")
    spec = TargetSpec(family, classes, saved.get("has_offset", False), saved.get("strata"))
    if not family.is_survival:
        return spec, None
    return spec, BaselineHazard(saved["hazard_times"], saved["hazard_strata"], saved["log_hazards"])


def read_feature_groups(saved: dict[str, Any]) -> FeatureGroups | None:
    """Return the groups in a result of `open_archive`, if the fit had any."""
    if "group_labels" not in saved:
        return None
    labels, indices = tuple(saved["group_labels"]), saved["group_indices"]
    if indices.shape != (saved["n_columns"],) or set(indices.tolist()) != set(range(len(labels))):
        raise ValueError("the groups do not match the coefficients")
    return FeatureGroups(labels, indices)


def _upgrade_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Return the format 2 header that makes the same predictions as a format 1 `header`."""
    if encoding := header["encoding"]:
        features = [
            {"column": feature["column"], "kind": "numeric", "mean": feature["mean"]}
            if feature["levels"] is None
            else {
                "column": feature["column"],
                "kind": "categorical",
                "levels": feature["levels"],
                "match_numbers": False,
            }
            for feature in encoding["features"]
        ]
        encoding = encoding | {"features": features, "training_columns": None, "read_options": {}}
    return header | {"requires": [], "encoding": encoding}


@contextmanager
def open_archive(file: FilePath) -> Iterator[dict[str, Any]]:
    """Yield the header entries and arrays. Report any error in the block as a damaged file."""
    with open(file, "rb") as stream:
        try:
            archive = zipfile.ZipFile(stream)
            content = json.loads(archive.read(_HEADER_NAME))
            if (version := content["spectre_fit"]) > FORMAT_VERSION:
                raise _UnsupportedFormatError(
                    f"{file} has format {version}, but this version of Spectre reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade Spectre."
                )
            if version == 1:
                content = _upgrade_format_1(content)
            if unsupported := sorted(set(content["requires"]) - _SUPPORTED_KEYS):
                raise _UnsupportedFormatError(
                    f"{file} requires {unsupported[0]!r}, which this version of Spectre does not "
                    "support. Upgrade Spectre."
                )
            for name in set(archive.namelist()) - {_HEADER_NAME}:
                # `zipfile` verifies the CRC only when a member is read to its end.
                content[name.removesuffix(".npy")] = np.load(io.BytesIO(archive.read(name)))
            yield content
        except _UnsupportedFormatError:
            raise
        except Exception as error:
            raise ValueError(
                f"{file} is damaged, or is not a saved Spectre fit "
                f"({type(error).__name__}: {error})."
            ) from error
