import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from batchyard.hpc_tech import network

# Of which ib0 is down, and usb0 has no address that another node could use.
NODE = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "10.0.0.1", "eth10": "10.0.1.1", "usb0": "169.254.0.2"}
NODE |= {"ib0": "10.1.0.1", "ib2": "10.1.2.1", "ib1": "10.1.1.1"}


@pytest.mark.parametrize(
    ("variables", "own_address", "first_node", "chosen"),
    [
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.0.0.1", "n1", "ib1"),
        ({"NCCL_SOCKET_IFNAME": "ib0,ib2,ib1"}, "10.0.0.1", "n1", "ib2"),
        ({"NCCL_SOCKET_IFNAME": "=eth,eth10"}, "10.0.0.1", "n1", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^lo"}, "10.0.0.1", "n1", None),
        ({"NCCL_SOCKET_IFNAME": "^=ib1,ib2,eth1"}, "127.0.1.1", "n1", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "usb"}, "10.0.0.1", "n1", None),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "mine"}, "10.0.0.1", "n1", "mine"),
        ({}, "10.0.0.1", "n1", None),
        ({}, "127.0.1.1", "n1", "ib1"),
        ({}, "127.0.1.1", "127.0.1.1", None),
    ],
)
def test_gloo_gets_one_whole_name_that_other_nodes_reach(monkeypatch, variables, own_address, first_node, chosen):
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in NODE.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "ib0") for name in NODE})
    monkeypatch.setattr(socket, "getaddrinfo", lambda *asked: [(0, 0, 0, "", (own_address, 0))])
    monkeypatch.setattr(os, "environ", dict(variables))
    network.set_gloo_interface(first_node)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def test_infiniband_without_its_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_ADAPTERS", tmp_path)
    monkeypatch.setattr(network, "_VERBS", "libabsent.so.1")
    assert network.why_infiniband_is_unused() is None
    (tmp_path / "mlx5_0").touch()
    assert "rdma-core" in network.why_infiniband_is_unused()
    monkeypatch.setattr(network, "_VERBS", None)
    assert network.why_infiniband_is_unused() is None
