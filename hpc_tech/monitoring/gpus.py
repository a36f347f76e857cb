"""Read GPUs through NVML or AMD SMI.

This runs as a process of its own, so that a driver that hangs or crashes cannot take a rank with it. For each line of
input it prints one line of JSON.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    sensors: dict[str, Callable[[], Any]]

    def read(self) -> dict[str, float]:
        reading: dict[str, float] = {"gpu": self.index}
        for name, sensor in self.sensors.items():
            # Each model lacks some sensor. NVML then raises, and AMD SMI may answer "N/A".
            with contextlib.suppress(Exception):
                reading[name] = round(float(sensor()), 3)
        return reading


def _nvidia_gpus() -> list[Gpu]:
    import pynvml as nvml

    def gpu(index: int) -> Gpu:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        sensors = {
            "use_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            "memory_gib": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used / _GIB,
            "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            "energy_j": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
        }
        return Gpu(index, nvml.nvmlDeviceGetUUID(handle), sensors)

    nvml.nvmlInit()
    return _visible([gpu(index) for index in range(nvml.nvmlDeviceGetCount())], "CUDA_VISIBLE_DEVICES")


def _amd_gpus() -> list[Gpu]:
    # ROCm ships the binding that matches its library.
    sys.path.append(f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/share/amd_smi")
    import amdsmi as smi

    def watts(handle: Any) -> int:
        # The MI300 and later report the first value, and earlier models the second. A missing value is 0xFFFF.
        power = smi.amdsmi_get_power_info(handle)
        given = (power.get("current_socket_power"), power.get("average_socket_power"))
        return next(value for value in given if isinstance(value, int) and 0 < value < 0xFFFF)

    def joules(handle: Any) -> float:
        counter = smi.amdsmi_get_energy_count(handle)
        return counter["energy_accumulator"] * counter["counter_resolution"] / 1e6

    def gpu(index: int, handle: Any, uuid: str) -> Gpu:
        sensors = {
            "use_percent": lambda: smi.amdsmi_get_gpu_activity(handle)["gfx_activity"],
            "memory_gib": lambda: smi.amdsmi_get_gpu_memory_usage(handle, smi.AmdSmiMemoryType.VRAM) / _GIB,
            "power_w": lambda: watts(handle),
            "energy_j": lambda: joules(handle),
        }
        return Gpu(index, uuid, sensors)

    smi.amdsmi_init()
    handles = smi.amdsmi_get_processor_handles()
    gpus = [gpu(index, handle, "") for index, handle in enumerate(handles)]
    # HIP numbers the GPUs differently from the PCI bus. Older releases of AMD SMI do not report HIP's numbers.
    with contextlib.suppress(Exception):
        places = [(smi.amdsmi_get_gpu_enumeration_info(handle), handle) for handle in handles]
        gpus = [gpu(int(place["hip_id"]), handle, place["hip_uuid"]) for place, handle in places]
    gpus = _visible(sorted(gpus, key=lambda found: found.index), "ROCR_VISIBLE_DEVICES")
    return _visible(gpus, "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES")


def _visible(gpus: list[Gpu], variable: str) -> list[Gpu]:
    if variable not in os.environ:
        return gpus
    names = [name.strip() for name in os.environ[variable].split(",") if name.strip()]
    if len(names) >= len(gpus):
        # Slurm's cgroup has hidden the others, and the numbers may still be the whole node's.
        return gpus
    return [gpu for name in names for place, gpu in enumerate(gpus) if name == str(place) or gpu.uuid.startswith(name)]


def main(most: int) -> None:
    """Answer each line of input with a reading of the first `most` visible GPUs."""
    # The libraries print their complaints to standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    reasons = []
    for library, find in (("NVML", _nvidia_gpus), ("AMD SMI", _amd_gpus)):
        try:
            gpus = find()[:most]
        except Exception as error:
            gpus = []
            reasons.append(f"{library}: {error}")
        if gpus:
            for _ in sys.stdin:
                print(json.dumps({"gpus": [gpu.read() for gpu in gpus]}), file=answers)
            return
    print(json.dumps({"error": "; ".join(reasons)}), file=answers)


if __name__ == "__main__":
    main(int(sys.argv[1]))
