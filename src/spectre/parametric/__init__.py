"""The elastic net as Lightning modules."""

from spectre.parametric.base import Parametric
from spectre.parametric.batch import DataBatch
from spectre.parametric.container import ModelType
from spectre.parametric.elastic_glm import ElasticGLM
from spectre.parametric.elastic_linear import ElasticLinear
from spectre.parametric.losses import MSELoss, r2_loss

__all__ = [
    "DataBatch",
    "ElasticGLM",
    "ElasticLinear",
    "MSELoss",
    "ModelType",
    "Parametric",
    "r2_loss",
]
