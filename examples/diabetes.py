"""Cross-validate ElasticLinear on the diabetes data (Efron et al., 2004), in its original units."""

import time

from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from torch import nn

from spectre.parametric import ElasticLinear

data = load_diabetes(scaled=False)
X, X_test, y, y_test = train_test_split(data.data, data.target, random_state=1)

module = ElasticLinear(model=nn.Linear(10, 1))
options = {"l1_ratio": [0.5, 0.9, 1.0], "rule": "1se"}
module.fit_cv(X, y, **options)  # The first call compiles or loads the kernels.
start_time = time.perf_counter()
module.fit_cv(X, y, **options)
elapsed_seconds = time.perf_counter() - start_time

coefs = zip(data.feature_names, module.weight[0].tolist(), strict=True)
selected_coefs = {name: coef for name, coef in coefs if coef != 0}
objective = module.loss(X, target=y).item()

print(f"5-fold CV:     alpha={module.alpha:.3g}, l1_ratio={module.l1_ratio:g}")
print(f"Features:      {len(selected_coefs)} of {X.shape[1]} selected")
for name, coef in selected_coefs.items():
    print(f"  {name:4} {coef:8.3f}")
print(f"Held-out R²:   {module.score(X_test, y_test):.3f}")
print(f"Duality gap:   {module.gap / objective:.1e} relative to the objective")
print(f"Time:          {elapsed_seconds * 1e3:.1f} ms")
