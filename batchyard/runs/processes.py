"""Identify a process so that a later one with the same pid is not mistaken for it, and signal processes."""

import contextlib
import functools
import socket
from collections.abc import Iterable
from typing import TypedDict

import psutil


class ProcessId(TypedDict):
    host: str
    pid: int
    born: float


def _born(process: psutil.Process) -> float:
    # On Linux, counted from boot, so that setting the clock does not change it.
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


def identify(pid: int | None = None) -> ProcessId:
    process = psutil.Process(pid)
    return {"host": socket.gethostname(), "pid": process.pid, "born": _born(process)}


def is_alive(identity: ProcessId) -> bool | None:
    """Return whether a process is still running, or None if it is on another machine."""
    if identity["host"] != socket.gethostname():
        return None
    try:
        process = psutil.Process(identity["pid"])
        return abs(_born(process) - identity["born"]) < 1.5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def descendants(pid: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def send(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)


@functools.cache
def user_name() -> str:
    return psutil.Process().username()
