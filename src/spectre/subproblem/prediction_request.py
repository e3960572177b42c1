"""The request for the linear predictors of all rows, for an error that is not a sum over rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spectre.families.base import Response
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.row_shard import RowRequest, RowShard


class Predictions(NamedTuple):
    """The rows of positive weight."""

    response: Response
    weights: FloatArray
    linear_predictor: FloatArray
    """(m, k, n), with the offset."""

    @classmethod
    def concatenate(cls, parts: list[Predictions]) -> Predictions:
        responses, weights, linear_predictors = zip(*parts, strict=True)
        y = np.concatenate([response.y for response in responses])
        response = Response(y, None, responses[0].intervals)  # Cox rows are always one part.
        return cls(response, np.concatenate(weights), np.concatenate(linear_predictors, axis=2))


@dataclass(frozen=True)
class PredictionRequest(RowRequest):
    """Its sum is a list with the `Predictions` of each shard."""

    coef: FloatArray

    def allocate_result(self) -> list[Predictions]:
        return []

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> list[Predictions]:
        (fit_count, output_count, width), center = self.coef.shape, self.columns.center
        flat_coef, products = self.coef.reshape(-1, width), []
        for part in shard.split_rows(shard.count_parts(width, output_count)):
            block = shard.matrix.select_block(part, local_indices, center)
            products.append(block.multiply_coef(flat_coef))
        linear_predictor = np.concatenate(products, axis=1).reshape(fit_count, output_count, -1)
        (row_indices,), values = shard.split_rows(1), shard.row_weights.values
        response = shard.response.select_outputs(self.columns.outputs).select_rows(row_indices)
        if response.offset is not None:
            linear_predictor += response.offset.T
        y = (
            response.y
            if isinstance(response.y, np.ndarray)
            else response.y.double().numpy(force=True)
        )
        weights = np.ones(len(row_indices)) if values is None else values[row_indices]
        return [Predictions(response._replace(y=y.astype(np.float64)), weights, linear_predictor)]
