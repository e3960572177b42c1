"""The training and test models of the cross-validation folds."""

from spectre.data.sources import DataSource, FoldSplit, MomentsSource
from spectre.fitting import explain_degenerate_target, validate_target_mean
from spectre.inputs.options import Settings
from spectre.runtime.threads import run_parallel
from spectre.solver.dispatch import should_precompute_gram, should_solve_on_device
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel

# The folds' moments may have this many elements, or twice as many as the data if that is more.
_MAX_MOMENTS_SIZE = 2**25
# Training rows that miss a class, or any event or positive count, have no finite intercept. The
# other rows then keep this fraction of their weights, which is too little to select a feature.
MIN_WEIGHT_FACTOR = 1e-6


class FoldModels:
    """Builds each fold's models, from precomputed moments if a full Gram matrix is worthwhile.

    The moments of each test set are computed once and merged into the training sets, so all folds
    together cost one Gram matrix.
    """

    keeps_coef = True
    """Whether a fold's coefficients are needed after they have been scored."""

    def __init__(self, source: DataSource, settings: Settings, alpha_count: int) -> None:
        self._source, self._settings, self._intercept = source, settings, settings.intercept
        self.alpha_count = alpha_count
        self.fold_weights, self.repeat_count = source.fold_weights, source.repeat_count
        self.fold_count = len(source.fold_weights)
        self.full_model = source.build_model(FoldSplit(), self._intercept)
        validate_target_mean(self.full_model, settings)
        self._moments = self._compute_moments() if self._should_precompute_moments() else None

    @property
    def has_precomputed_moments(self) -> bool:
        return self._moments is not None

    def build_train_model(self, fold: int | None, *, use_moments: bool = True) -> QuadraticModel:
        """Return the model of the training rows of `fold`, or of all rows for None."""
        if use_moments and self._moments is not None:
            return self._moments.build_model(FoldSplit(fold), self._intercept)
        if fold is None:
            return self.full_model
        model = self._source.build_model(FoldSplit(fold), self._intercept)
        if explain_degenerate_target(model, self._settings):
            split = FoldSplit(fold, min_factor=MIN_WEIGHT_FACTOR)
            return self._source.build_model(split, self._intercept)
        model.row_gram = self.full_model.row_gram
        return model

    def build_union_model(self, fold: int) -> QuadraticModel:
        """Return a new model of the training and test rows of `fold`."""
        return self._source.build_model(FoldSplit(fold, adds_test=True), True)

    def build_test_model(self, fold: int, *, use_moments: bool = True) -> QuadraticModel:
        """Return the model of the test rows of `fold`, centered even without an intercept."""
        source = self._moments if use_moments and self._moments else self._source
        return source.build_model(FoldSplit(fold, is_test=True), True)

    def _should_precompute_moments(self) -> bool:
        if not self._source.is_partition or self._source.stores_moments:
            return False
        if self._settings.family != "gaussian":
            return False
        model = self.full_model
        if should_solve_on_device(model, True):  # The device merges its own moments.
            return False
        size = self.fold_count * model.feature_count * (model.feature_count + model.output_count)
        if size > max(_MAX_MOMENTS_SIZE, 2 * model.matvec_cost):
            return False
        return should_precompute_gram(model, self.fold_count * self.alpha_count)

    def _compute_moments(self) -> MomentsSource:
        def build_gram_model(fold: int) -> GramModel:
            return GramModel.from_model(
                self._source.build_model(FoldSplit(fold, is_test=True), True)
            )

        model = self.full_model
        cost = model.estimate_gram_cost(model.feature_count) + self.fold_count * model.matvec_cost
        gram_models = run_parallel(build_gram_model, range(self.fold_count), cost)
        return MomentsSource(dict(enumerate(gram_models)), self.fold_count, self._source.metadata)
