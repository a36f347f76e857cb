"""The `sitecustomize` of a user's script under test, so that the script itself stays plain."""

import importlib
import os
import socket
import sys


def listen_on_loopback():
    """Left alone, torch's store listens on every interface."""
    import torch

    def store(host_name, port, world_size=None, is_master=False, *args, **kwargs):
        listener = socket.create_server((host_name, port)).detach() if is_master else None
        return torch.distributed.TCPStore(
            host_name, port, world_size, is_master, *args, **kwargs, master_listen_fd=listener
        )

    for module in ("rendezvous", "elastic.rendezvous.static_tcp_rendezvous"):
        importlib.import_module(f"torch.distributed.{module}").TCPStore = store


def start_deepspeed_on_the_cpu():
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def pace():
    import pacing

    from batchyard.runs.context import Context

    step_done = Context.step_done

    def step_done_and_hold(context, step, total):
        step_done(context, step, total)
        pacing.after_step(step, context.rank, context)

    Context.step_done = step_done_and_hold


if __name__ == "sitecustomize" and "train.py" in sys.orig_argv:
    listen_on_loopback()
    if "zero3.json" in sys.orig_argv:
        start_deepspeed_on_the_cpu()
    if "PACING_DIR" in os.environ and "BATCHYARD_ATTEMPT" in os.environ:
        pace()
