"""The array types and the precision of all numerical code."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]

EPS = float(np.finfo(np.float64).eps)
