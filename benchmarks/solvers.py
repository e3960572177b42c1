"""The settings, installation and worker processes of the benchmarked solvers."""

import os
import select
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]
# Holds the peers' environments and the stored results.
CACHE_DIRECTORY = REPOSITORY_ROOT / ".bench"
RESULTS_FILE = CACHE_DIRECTORY / "results.json"
RANDOM_RESULTS_FILE = CACHE_DIRECTORY / "random_results.json"


@dataclass(frozen=True)
class Peer:
    """A solver that Spectre is compared with."""

    settings: tuple[str, ...]
    """Those for the Gaussian family. `family_adapters.list_settings` has the others."""
    initial_log_tol: int
    """log10 of the loosest tolerance, where tuning starts."""
    parallel_backends: tuple[str, ...]
    """Backends that can fit the cross-validation folds in parallel."""
    packages: tuple[str, ...] = ()
    python_version: str | None = None
    """The latest Python version that the peer supports, if older than Spectre's."""


class Installation(NamedTuple):
    command: list[str]
    """The command that starts the solver's worker process."""
    version: str


PEERS = {
    "sklearn": Peer(
        ("cyclic", "random", "gram cyclic", "gram random"), -1, ("threading",), ("scikit-learn",)
    ),
    "celer": Peer(("keep", "prune"), -1, ("multiprocessing",), ("celer",), "3.13"),
    "skglm": Peer(("default",), -2, ("multiprocessing",), ("skglm",)),
    "adelie": Peer(
        ("serial", "parallel"), -5, ("threading",), ("adelie", "joblib", "threadpoolctl"), "3.12"
    ),
    "glmnet": Peer(("naive", "covariance"), -5, ("multiprocessing",)),
    "glum": Peer((), -1, ("threading",), ("glum",), "3.13"),
}


def _try_command(*command) -> bool:
    """Run `command` and return whether it succeeded."""
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def _create_conda_environment(prefix: Path, *packages: str) -> bool:
    return _try_command("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages)


def _create_python_environment(prefix: Path, python_version: str | None) -> bool:
    if python_version:
        return _create_conda_environment(prefix, f"python={python_version}", "pip")
    return _try_command(sys.executable, "-m", "venv", prefix)


def install_solver(name: str) -> Installation | None:
    """Install the solver `name` if it is missing. Return None if installation fails."""
    prefix = CACHE_DIRECTORY / name
    if name == "glmnet":
        version_arguments = ["-e", 'cat(format(packageVersion("glmnet")))']
        has_system_glmnet = _try_command("Rscript", *version_arguments)
        executable = "Rscript" if has_system_glmnet else str(prefix / "bin" / "Rscript")
        if not shutil.which(executable):
            _create_conda_environment(prefix, "r-glmnet")
        worker_arguments = [str(REPOSITORY_ROOT / "benchmarks" / "glmnet.R")]
    else:
        package = PEERS[name].packages[0] if name in PEERS else "spectre-elastic"
        version_arguments = [
            "-c",
            f"from importlib.metadata import version; print(version({package!r}))",
        ]
        executable = str(prefix / "bin" / "python") if name in PEERS else sys.executable
        if name in PEERS and not _try_command(executable, *version_arguments):
            _create_python_environment(prefix, PEERS[name].python_version)
            _try_command(executable, "-m", "pip", "install", *PEERS[name].packages)
        worker_arguments = ["-m", "benchmarks.worker", name]
    if not _try_command(executable, *version_arguments):
        return None
    version = subprocess.check_output([executable, *version_arguments], text=True).strip()
    return Installation([executable, *worker_arguments], version)


class WorkerProcess:
    """A solver's subprocess, started on the first request and restarted after it is killed."""

    def __init__(self, command: list[str]) -> None:
        self._command, self._process = command, None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def send_request(self, request: list, timeout_seconds: float) -> float | None:
        """Return the solve time in seconds, or kill the process and return None on timeout."""
        self._process = process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=REPOSITORY_ROOT,
            start_new_session=True,
        )
        print(*request, sep="\t", file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], timeout_seconds)[0]:
            self.kill_process()
            return None
        if response := process.stdout.readline():
            return float(response)
        self.kill_process()
        raise ChildProcessError(f"Worker {self._command} exited during request {request}.")

    def kill_process(self) -> None:
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None
