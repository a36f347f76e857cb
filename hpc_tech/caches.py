"""Give each rank its own compiler caches, so that ranks and jobs do not block each other."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from batchyard.spec.cluster import ClusterSpec

# These variables say where the Hugging Face cache is, and whether the Hub may be contacted.
HUB_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_HUB_OFFLINE", "XDG_CACHE_HOME")
_COMPILER_VARIABLES = (
    "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR",
)  # fmt: skip
_placed: list[Path] = []


def place_caches(cluster: ClusterSpec) -> None:
    """Point the cache variables that are unset at a new temporary folder on the node.

    In a shared folder, the lock that a killed build leaves behind would hang the next build.
    """
    compilers = _COMPILER_VARIABLES if cluster.scheduler == "slurm" else ()
    if names := {*compilers, *cluster.job_scratch_env} - os.environ.keys():
        _placed.append(folder := Path(tempfile.mkdtemp(prefix="batchyard-caches-")))
        for name in names:
            (folder / name).mkdir()
            os.environ[name] = str(folder / name)


# Registered before any library's handler, so it runs after those that write their caches at exit.
@atexit.register
def remove_caches() -> None:
    for folder in _placed:
        shutil.rmtree(folder, ignore_errors=True)
