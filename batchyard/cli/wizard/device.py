"""Detect this machine's AMD GPU, to choose among Primus's folders of configs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

# An architecture serves several products, and Primus keeps its configs under one of them.
_BY_ARCHITECTURE = {"gfx942": "MI300X", "gfx950": "MI355X"}


def detect_device(known: Sequence[str]) -> str | None:
    """Return the name in `known`, such as MI300X, of the GPU that `rocminfo` finds, or None."""
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin"])
    if not (program := shutil.which("rocminfo", path=folders)):
        return None
    try:
        output = subprocess.run([program], capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    products = re.findall(r"Marketing Name:.*?\b(MI\d+\w*)", output)
    architectures = [_BY_ARCHITECTURE.get(name) for name in re.findall(r"Name:\s+(gfx\w+)", output)]
    return next((name for name in (*products, *architectures) if name in known), None)
