"""The options that all fitting functions share: names, documentation, defaults and validation."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from spectre.families.base import Family
from spectre.families.factory import DEFAULT_TWEEDIE_POWER, FAMILY_NAMES, TIE_RULES, create_family
from spectre.inputs import scalars
from spectre.inputs.arrays import to_real_array
from spectre.inputs.feature_groups import resolve_feature_groups, validate_feature_groups
from spectre.inputs.placement import validate_device
from spectre.inputs.rows import InputMetadata, ValidatedRows
from spectre.inputs.tensors import ArraySpec
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import UNBOUNDED
from spectre.penalties.factory import Grouping, create_penalty
from spectre.runtime.distributed import GROUP_OPTIONS_HELP, Communicator
from spectre.runtime.types import FloatArray
from spectre.subproblem.base import QuadraticModel
from spectre.tables.frames import FeatureNames

# Penalty factors are multiplied by variances, and the products must stay within float64's range.
_MIN_FACTOR, _MAX_FACTOR = 1e-100, 1e100

_UNNAMED = InputMetadata(ArraySpec(), is_single_output=False)

# The options that have one value for each row.
ROW_OPTIONS = ("weights", "offset", "strata")
_FAMILY_BY_OPTION = {"tweedie_power": "tweedie", "ties": "cox", "strata": "cox"}

# For each parameter, the names that users of scikit-learn or glmnet are likely to pass instead.
_ALTERNATIVE_NAMES = {
    "alpha": ("alphas", "lambda", "lambda_"),
    "alphas": ("lambda", "lambda_", "n_alphas", "nlambda"),
    "feature_names": ("columns", "names"),
    "feature_groups": ("column_groups", "grp_indices", "index"),
    "folds": ("cv", "foldid", "n_splits", "nfolds"),
    "intercept": ("fit_intercept",),
    "lower": ("lower_limits", "positive"),
    "max_features": ("dfmax",),
    "progress": ("verbose",),
    "scoring": ("measure", "metric", "type_measure"),
    "seed": ("random_state",),
    "standardize": ("normalize",),
    "start": ("coef_init", "warm_start"),
    "tol": ("thresh",),
    "tweedie_power": ("power", "var_power"),
    "upper": ("upper_limits",),
    "weights": ("sample_weight",),
}


class Options(TypedDict, total=False):
    """The shared keyword options. `format_option_docs` copies these entries into docstrings.

    family : str
        The loss: "gaussian", "binomial", "multinomial", "poisson", "gamma", "tweedie" or "cox".
    offset : array-like of shape (n_samples,) or (n_samples, n_outputs)
        A known term of the linear predictor, such as the logarithm of an exposure.
    tweedie_power : float
        For "tweedie", the power of the mean in the variance, from 1 (Poisson) to 2 (gamma).
    ties : "efron" or "breslow"
        For "cox", the partial likelihood of events that share a time.
    strata : array-like of shape (n_samples,)
        For "cox", a label for each row. Each stratum has its own baseline hazard.
    weights : array-like of shape (n_samples,)
        Non-negative sample weights. A weight of 3 is equivalent to repeating the row three times.
    missing : "mean"
        Replaces a null or NaN in a numeric or date column of a table by the column's training mean,
        in predictions too. None makes it an error.
    feature_names : list of str
        The names of the features, if `X` is not a table.
    intercept : bool
        Whether to fit an intercept, which is never penalized.
    standardize : bool
        Whether to penalize the coefficients as if each feature had unit variance. Constant
        features are then excluded. Coefficients are returned on the original scale.
    penalty_factor : float, array-like of shape (n_features,) or dict
        Multiplier of each feature's penalty: 0 leaves it unpenalized, and inf excludes it. None
        means 1. A dict is keyed by the names of features or of columns, and may omit some.
    lower : float, array-like of shape (n_features,) or dict
        Lower bounds on the coefficients, at most 0. None means unbounded.
    upper : float, array-like of shape (n_features,) or dict
        Upper bounds on the coefficients, at least 0. None means unbounded.
    feature_groups : array-like of shape (n_features,), dict or "columns"
        Features that are selected together, as in the group lasso: a label for each feature; a
        dict from each label to its column names, with every other feature alone; or "columns",
        which groups the indicators of each categorical column of a table.
    within_group_ratio : float
        Weight of the L1 norm against the groups' norms: 0 selects whole groups, a larger value
        also selects within them (the sparse-group lasso), and 1 ignores the groups.
    joint : bool
        Whether each group, or each feature, spans all outputs, as in the multi-task elastic net.
    relax : float
        Interpolates between the penalized solution (0) and the unpenalized refit on its selected
        features (1). Cross-validation also accepts a list of candidates.
    max_features : int
        A path stops before the first solution that selects more features than this. A single
        fit raises ValueError instead.
    tol : float
        Tolerance for the duality gap, relative to the objective. 0 solves to round-off.
    progress : bool
        Whether to show a progress bar. None shows one in a terminal or notebook after a second.
    device : str or torch.device
        Where to solve: "cuda", "cuda:1" or "cpu". None solves where `X` or its batches are. A
        problem that is too small to gain from a GPU is solved on the CPU.
    group : torch.distributed.ProcessGroup
        Each rank of the group passes its own rows, and receives the result for all rows.
    """

    family: str
    offset: Any
    tweedie_power: float
    ties: str
    strata: Any
    weights: Any
    missing: str | None
    feature_names: Any
    intercept: bool
    standardize: bool
    penalty_factor: Any
    lower: Any
    upper: Any
    feature_groups: Any
    within_group_ratio: float
    joint: bool
    relax: Any
    max_features: int | None
    tol: float
    progress: bool | None
    device: Any
    group: Any


@dataclass(frozen=True)
class Settings:
    """Validated `Options`. `ROW_OPTIONS` and `group` are validated when the data is loaded."""

    family: str = "gaussian"
    offset: Any = None
    tweedie_power: float = DEFAULT_TWEEDIE_POWER
    ties: str = TIE_RULES[0]
    strata: Any = None
    weights: Any = None
    missing: str | None = None
    feature_names: FeatureNames | None = None
    intercept: bool = True
    standardize: bool = False
    penalty_factor: Any = None
    lower: Any = None
    upper: Any = None
    feature_groups: Any = None
    within_group_ratio: float = 0.0
    joint: bool = False
    relax: Any = 0.0
    max_features: int | None = None
    tol: float = 1e-6
    progress: bool | None = None
    device: str | None = None
    group: Any = None

    @classmethod
    def from_options(
        cls,
        options: Mapping[str, Any],
        function: Callable[..., Any] | None = None,
        *,
        allow_relax_list: bool = False,
    ) -> Settings:
        """Validate `options`. The error for an unknown one suggests `function`'s parameters."""
        validators = _VALIDATORS
        if allow_relax_list:
            validators = validators | {"relax": scalars.validate_unique_fractions}
        if unknown_names := options.keys() - validators.keys():
            _reject_unknown_option(min(unknown_names), function)
        values = {name: validators[name](name, value) for name, value in options.items()}
        family = values.get("family", cls.family)
        for name in values.keys() & _FAMILY_BY_OPTION.keys():
            value, required_family = values[name], _FAMILY_BY_OPTION[name]
            is_default = value is None if name == "strata" else value == getattr(cls, name)
            if family != required_family and not is_default:
                raise ValueError(
                    f"{name} needs family={required_family!r}, but family is {family!r}."
                )
        if family == "cox":  # Centering does not change its loss, and no intercept is fitted.
            values["intercept"] = True
        return cls(**values)

    def create_family(self) -> Family:
        return create_family(self.family, self.tweedie_power, self.ties)

    def validate_rows(self, X: Any, y: Any) -> ValidatedRows:
        family = self.create_family()
        return ValidatedRows.from_arrays(X, y, self.weights, None, family, self.offset, self.strata)

    @property
    def feature_limit(self) -> float:
        """`max_features`, with infinity for None."""
        return np.inf if self.max_features is None else self.max_features

    def broadcast_to_features(
        self, feature_count: int, metadata: InputMetadata = _UNNAMED
    ) -> Settings:
        """Return the settings with a (p,) array for each per-feature option that is not None.

        `feature_groups` becomes a `FeatureGroups`.
        """
        arrays: dict[str, Any] = {
            name: _broadcast_option(name, values, feature_count, metadata)
            for name in PER_FEATURE_OPTIONS
            if (values := getattr(self, name)) is not None
        }
        if self.feature_groups is not None:
            groups = arrays["feature_groups"] = resolve_feature_groups(
                self.feature_groups, feature_count, metadata.feature_names, metadata.encoding
            )
            if "penalty_factor" in arrays:
                groups.validate_constant("penalty_factor", arrays["penalty_factor"])
        return replace(self, **arrays) if arrays else self

    def build_penalty(
        self, l1_ratio: float, feature_std: FloatArray | None, feature_count: int, output_count: int
    ) -> Penalty:
        """Build the penalty. Requires settings that `broadcast_to_features` returned."""
        bounds = UNBOUNDED
        if self.lower is not None or self.upper is not None:
            bounds = np.empty((feature_count, 2))
            # Adding 0.0 converts a bound of -0.0 to 0.0.
            bounds[:, 0] = -np.inf if self.lower is None else self.lower + 0.0
            bounds[:, 1] = np.inf if self.upper is None else self.upper + 0.0
        factors = np.ones(feature_count) if self.penalty_factor is None else self.penalty_factor
        return create_penalty(
            l1_ratio, factors, feature_std, bounds, self.build_grouping(output_count)
        )

    def build_grouping(self, output_count: int) -> Grouping:
        labels = self.feature_groups and self.feature_groups.indices
        return Grouping(labels, self.within_group_ratio, self.joint and output_count > 1)

    def attach_groups(self, metadata: InputMetadata) -> InputMetadata:
        """Return `metadata` with the groups that `broadcast_to_features` has found."""
        groups = self.feature_groups
        return replace(metadata, feature_groups=groups) if groups else metadata

    def build_model_penalty(self, model: QuadraticModel, l1_ratio: float) -> Penalty:
        """Build the penalty with the shape and the feature scales of `model`."""
        feature_std = model.feature_std if self.standardize else None
        return self.build_penalty(l1_ratio, feature_std, model.feature_count, model.output_count)


def _reject_unknown_option(name: str, function: Callable[..., Any] | None) -> None:
    """Raise a TypeError that suggests the parameter of `function` that `name` probably means."""
    parameters = inspect.signature(function).parameters if function else _VALIDATORS
    choices = [parameter for parameter in parameters if parameter not in ("X", "y")]
    if name == "groups":
        raise TypeError(f"Unknown option {name!r}. {GROUP_OPTIONS_HELP}")
    if name == "max_iter":
        raise TypeError("Unknown option 'max_iter'. No iteration limit exists; tol sets accuracy.")
    if name == "alpha" and "alphas" in choices:
        raise TypeError(
            "Unknown option 'alpha'. Did you mean 'alphas' (the penalty strengths) or 'l1_ratio' "
            "(glmnet's alpha)?"
        )
    for choice in choices:
        if name in _ALTERNATIVE_NAMES.get(choice, ()):
            raise TypeError(f"Unknown option {name!r}. Did you mean {choice!r}?")
    scalars.validate_choice("option", name, choices, TypeError)


@contextmanager
def validate_rank_options(options: Mapping[str, Any]) -> Iterator[list[Any]]:
    """Yield a list for the validated arguments, and require that it is equal on all ranks.

    With the `group` option, an error in the block on one rank is raised on all ranks.
    """
    communicator = Communicator(options.get("group"))
    arguments: list[Any] = []
    with communicator.synchronize_errors():
        yield arguments
    if communicator.rank_count == 1:
        return
    local_options: dict[str, Any] = dict.fromkeys((*ROW_OPTIONS, "group", "progress", "device"))
    shared_arguments = [
        replace(argument, **local_options) if isinstance(argument, Settings) else argument
        for argument in arguments
    ]
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        if len(set(communicator.gather_results(lambda: repr(shared_arguments)))) > 1:
            raise ValueError(
                "The ranks of group were given different options. Only X, y, weights, offset, "
                "device and progress may differ between ranks."
            )


def format_option_docs(defaults: Mapping[str, Any]) -> str:
    """Return the NumPy-style entries of the options that `defaults` names, with those defaults."""
    entries = re.findall(r"^(\w+) : (.*)((?:\n    .*)+)", inspect.getdoc(Options) or "", re.M)
    return "\n".join(
        f"{name} : {type_text}, default={defaults[name]!r}{description}"
        for name, type_text, description in entries
        if name in defaults
    )


def fill_docstring[Target](**replacements: str) -> Callable[[Target], Target]:
    """Return a decorator that fills the `{name}` placeholders of a docstring."""

    def decorate_target(target: Target) -> Target:
        if target.__doc__:  # python -OO removes docstrings.
            target.__doc__ = inspect.cleandoc(target.__doc__).format(**replacements)
        return target

    return decorate_target


def document_options[Function: Callable[..., Any]](
    **default_overrides: Any,
) -> Callable[[Function], Function]:
    """Return a decorator that expands `**options` in a signature, and `{options}` in a docstring.

    The function is not wrapped, so it must apply `default_overrides` itself.
    """
    defaults = {field.name: field.default for field in fields(Settings)} | default_overrides

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return fill_docstring(options=format_option_docs(defaults))(function)

    return decorate_function


class _PerFeatureOption(NamedTuple):
    default: float
    is_valid: Callable[[FloatArray], Any]
    requirement: str


def _is_valid_penalty_factor(factors: FloatArray) -> Any:
    is_in_range = (factors >= _MIN_FACTOR) & (factors <= _MAX_FACTOR)
    return is_in_range | (factors == 0) | (factors == np.inf)


PER_FEATURE_OPTIONS = {
    "penalty_factor": _PerFeatureOption(
        1.0,
        _is_valid_penalty_factor,
        "must not be negative or NaN (use 0 for an unpenalized feature, inf for an excluded one, "
        f"and otherwise {_MIN_FACTOR:g} to {_MAX_FACTOR:g})",
    ),
    "lower": _PerFeatureOption(-np.inf, lambda bounds: bounds <= 0, "must be at most 0"),
    "upper": _PerFeatureOption(np.inf, lambda bounds: bounds >= 0, "must be at least 0"),
}


def _validate_per_feature_option(name: str, values: Any) -> FloatArray | dict[str, float]:
    """Return a 0-D or 1-D array, or a dict by feature name for a mapping or a labeled Series."""
    keys = list(values.keys()) if hasattr(values, "keys") else None
    if keys is not None and not isinstance(values, Mapping) and keys == list(range(len(keys))):
        keys = None  # A Series with the default index is positional.
    if keys is not None:
        values = [values[key] for key in keys]
    array = to_real_array(name, values).astype(np.float64)
    if array.ndim > 1:
        raise ValueError(
            f"{name} must be one number or one for each column of X, but has shape {array.shape}."
        )
    option = PER_FEATURE_OPTIONS[name]
    is_valid = option.is_valid(array)
    if not is_valid.all():
        index = int(is_valid.argmin())
        label = f"{name}[{keys[index] if keys else index!r}]" if array.ndim else name
        raise ValueError(f"{name} {option.requirement}, but {label} is {array.flat[index]}.")
    return array if keys is None else dict(zip(map(str, keys), array.tolist(), strict=True))


def _broadcast_option(
    name: str, values: Any, feature_count: int, metadata: InputMetadata
) -> FloatArray:
    """Return the validated `values` of a per-feature option as a (p,) array."""
    if isinstance(values, dict):
        if metadata.encoding is not None:
            values = metadata.encoding.expand_columns(values)
        labels = (feature_names := metadata.feature_names) or map(str, range(feature_count))
        defaults = dict.fromkeys(labels, PER_FEATURE_OPTIONS[name].default)
        for key in values.keys() - defaults.keys():
            if feature_names is None:
                raise ValueError(
                    f"{name} has the key {key!r}, but X is not a table, and feature_names is None."
                )
            scalars.validate_choice(f"column in {name}", key, defaults)
        return np.array(list((defaults | values).values()))
    if values.ndim and len(values) != feature_count:
        raise ValueError(f"{name} has {len(values)} values, but X has {feature_count} columns.")
    return np.full(feature_count, values)


def _validate_feature_names(name: str, values: Any) -> FeatureNames:
    if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with one name for each feature, not {values!r}.")
    names = tuple(map(str, values))
    if duplicates := [key for key, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{name} must be unique, but repeats {duplicates[0]!r}.")
    return names


def _allow_none(validator: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else validator(name, value)


_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys((*ROW_OPTIONS, "group"), lambda _, value: value),
    "family": lambda name, value: scalars.validate_choice(name, value, FAMILY_NAMES),
    "ties": lambda name, value: scalars.validate_choice(name, value, TIE_RULES),
    "tweedie_power": scalars.validate_tweedie_power,
    **dict.fromkeys(("intercept", "standardize", "joint"), scalars.validate_bool),
    **dict.fromkeys(PER_FEATURE_OPTIONS, _allow_none(_validate_per_feature_option)),
    "missing": _allow_none(lambda name, value: scalars.validate_choice(name, value, ["mean"])),
    "feature_names": _allow_none(_validate_feature_names),
    "feature_groups": _allow_none(validate_feature_groups),
    **dict.fromkeys(("relax", "within_group_ratio"), scalars.validate_fraction),
    "max_features": _allow_none(scalars.validate_non_negative_int),
    "tol": scalars.validate_non_negative,
    "device": _allow_none(validate_device),
    "progress": _allow_none(scalars.validate_bool),
}
