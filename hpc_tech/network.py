"""Choose the network interface between a job's nodes, and check that InfiniBand can be used."""

import ctypes
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

_ADAPTERS = Path("/sys/class/infiniband")
_VERBS = "libibverbs.so.1"
# NCCL's default choice: InfiniBand, or else any interface that is not local to the node.
_USUAL_INTERFACES = ("ib", "^lo,docker,virbr")


def set_gloo_interface(first_node: str) -> None:
    """Point Gloo, which ranks use beside NCCL, at the interface that the site names for NCCL.

    Gloo takes no name prefixes. By default it listens on the address of the node's host name, which may be loopback.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    names, for_nccl = _connected_interfaces(), os.environ.get("NCCL_SOCKET_IFNAME", "")
    found = _matching(for_nccl, names)
    if for_nccl.startswith("^"):
        # What a list of exclusions leaves may still be local to the node, as a bridge is.
        names, found = found, []
    if not found and not re.fullmatch(r"127(\.\d+){3}", first_node) and not _hostname_is_not_loopback():
        found = [name for wanted in _USUAL_INTERFACES for name in _matching(wanted, names)]
    if found:
        os.environ["GLOO_SOCKET_IFNAME"] = found[0]


def _connected_interfaces() -> list[str]:
    """List the interfaces that are up and that other nodes can reach, in the same order on every node."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return sorted(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in up
        for one in addresses
        if one.family in (socket.AF_INET, socket.AF_INET6) and not one.address.startswith(("fe80:", "169.254."))
    )


def _matching(wanted: str, names: Sequence[str]) -> list[str]:
    """Return the names that match a value of NCCL_SOCKET_IFNAME.

    That is a list of prefixes. A leading ^ excludes them, and = makes them whole names.
    """
    listed = [entry.partition(":")[0] for entry in wanted.lstrip("^=").split(",") if entry]
    is_exact = wanted.removeprefix("^").startswith("=")
    found = [name for entry in listed for name in names if (name == entry if is_exact else name.startswith(entry))]
    return [name for name in names if name not in found] if wanted.startswith("^") else found


def _hostname_is_not_loopback() -> bool:
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        return False
    return not address.startswith(("127.", "::1"))


def why_infiniband_is_unused() -> str | None:
    """Return a warning if this node has InfiniBand and NCCL cannot use it, as in an image without its library."""
    if not any(_ADAPTERS.glob("*")):
        return None
    try:
        ctypes.CDLL(_VERBS)
    except OSError:
        return (
            f"This node has InfiniBand, and the ranks cannot load {_VERBS}, so NCCL will use slower sockets. "
            "An image needs rdma-core: on Debian or Ubuntu, libibverbs1 and ibverbs-providers."
        )
    return None
