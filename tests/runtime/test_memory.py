"""Memory checks under `ulimit` and cgroup limits."""

import subprocess
import sys

import pytest

from spectre.runtime.memory import read_cgroup_limit

LIMITED_PROGRAM = """
import resource, numpy as np, psutil, scipy.sparse, spectre
rng = np.random.default_rng(0)
wide_X, y = rng.random((20, 30_000)), rng.random(20)
sparse_X = scipy.sparse.random_array((30_000, 1_000_000), density=1e-5, rng=rng)
path = spectre.fit_path(wide_X, y, 20)
limit = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for oversized_call in (
    lambda: spectre.Moments().update(wide_X, y),
    lambda: spectre.fit(sparse_X, rng.random((30_000, 300)), 0.1),
    lambda: spectre.fit(sparse_X, rng.random(30_000), 0),
    lambda: spectre.fit_path(wide_X, y, 10**9),
    lambda: spectre.fit_path(sparse_X, rng.random(30_000), 10_000, l1_ratio=0),
    lambda: spectre.cross_validate(wide_X, y, 2_000, l1_ratio=0),
    lambda: path.predict(scipy.sparse.csc_array((20_000_000, 30_000))),
):
    try:
        oversized_call()
    except MemoryError as error:
        print(error)
print(spectre.fit(wide_X, y, 0.01).converged)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_address_space_limit_rejects_large_fits_with_a_remedy_and_allows_small_ones():
    output = subprocess.check_output([sys.executable, "-c", LIMITED_PROGRAM], text=True)
    *messages, converged = output.splitlines()
    assert converged == "True"
    assert len(messages) == 7
    for message in messages:
        assert message.partition("GB is available. ")[2], message


@pytest.mark.parametrize(
    ("cgroup_membership", "limit_files"),
    [
        ("0::/", {"memory.max": "500"}),
        ("0::/job/step", {"job/memory.max": "500", "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/outside", {"memory/memory.limit_in_bytes": "500"}),
    ],
)
def test_read_cgroup_limit_finds_the_limit_in_v1_and_v2(cgroup_membership, limit_files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limit_files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup_membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cgroup_limit(tmp_path) == 500
