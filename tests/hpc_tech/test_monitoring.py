import json
import os
import re
import subprocess
import sys
import time

import pytest

from batchyard.hpc_tech.monitoring import gpus
from batchyard.hpc_tech.monitoring.usage import usage_of
from batchyard.runs import files
from batchyard.runs.folder import Run

from support import gpu_libraries
from support.user import all_logs, base_environment, processes_of, read_rows, wait_until

# Ends once there are enough samples, however busy the machine is.
SAMPLED = "command.line=until [ $(cat $BATCHYARD_ATTEMPT/usage-0.jsonl | wc -l) -ge 3 ]; do sleep 0.2; done"


def with_gpus(env, folder, vendor="nvidia", fault=""):
    if vendor == "amd" and not gpu_libraries.AMDSMI_BINDING.exists():
        message = "AMD SMI's binding is not installed; `make test` installs it."
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    kept = {name: value for name, value in env.items() if not name.endswith("_VISIBLE_DEVICES")}
    return kept | gpu_libraries.environment(folder, vendor, fault)


def read_once(env, most=8):
    done = subprocess.run([sys.executable, gpus.__file__, str(most)], input=b"\n", env=env, capture_output=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("vendor", "variables", "expected"),
    [
        ("nvidia", {}, [0, 1, 2, 3]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "3,1"}, [3, 1]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "GPU-2a"}, [2]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3]),
        ("amd", {"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "0,2"}, [1, 3]),
        ("amd", {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, [2, 3]),
    ],
)
def test_the_runs_own_gpus_are_read_in_common_units(tmp_path, vendor, variables, expected):
    readings = read_once(with_gpus(base_environment(), tmp_path, vendor) | variables)["gpus"]
    # The counters all began at one time, so each is in proportion to its GPU's power.
    uptimes = [reading.pop("energy_j") / reading["power_w"] for reading in readings]
    assert uptimes == pytest.approx([time.monotonic()] * len(expected), abs=60)
    assert readings == [
        {"gpu": gpu, "use_percent": 0 if gpu == 1 else 90, "memory_gib": gpu + 1, "power_w": 100 * (gpu + 1)}
        for gpu in expected
    ]


def test_a_missing_sensor_leaves_the_others(tmp_path):
    answer = read_once(with_gpus(base_environment(), tmp_path, fault="no counter"), most=1)
    assert answer == {"gpus": [{"gpu": 0, "use_percent": 90, "memory_gib": 1, "power_w": 100}]}


@pytest.mark.slow
def test_a_run_is_sampled_and_its_idle_gpu_pointed_out(user):
    user.env = with_gpus(user.env, user.cwd)
    settings = ("resources.gpus_per_node=2", "monitoring.interval=1s", "monitoring.idle_after=1s")
    run = user.submit("action=command", SAMPLED, *settings)
    assert [path.name for path in run.glob("attempts/1/usage-*")] == ["usage-0.jsonl"]
    assert re.findall(r"warning: GPU (\d) on \S+ has been idle", all_logs(run)) == ["1"]
    usage, samples = usage_of(Run(run), 1), read_rows(run / "attempts/1/usage-0.jsonl")
    assert [note[:5] for note in usage.idle] == ["GPU 1"]
    assert [usage.metrics[f"gpu_{name}"] for name in ("use_percent", "power_w", "memory_gib")] == pytest.approx(
        [45, 150, 2]
    )
    joules = [sum(gpu["energy_j"] for gpu in sample["gpus"]) for sample in samples if sample["gpus"]]
    assert usage.metrics["gpu_energy_kwh"] == pytest.approx((joules[-1] - joules[0]) / 3.6e6)
    assert 0 < usage.metrics["host_cpu_percent"] <= 100 and usage.metrics["host_memory_gib"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "line"), [("hang", "command.line=sleep 1"), ("crash", SAMPLED)])
def test_a_broken_driver_does_not_touch_the_run(user, fault, line):
    user.env = with_gpus(user.env, user.cwd, fault=fault)
    run = user.submit("action=command", line, "resources.gpus_per_node=1", "monitoring.interval=1s")
    wait_until(lambda: not processes_of(run), 30, "the GPUs' reader to end")
    assert not any(sample["gpus"] for sample in read_rows(run / "attempts/1/usage-0.jsonl"))


def test_monitoring_can_be_turned_off(user):
    run = user.submit("action=command", "command.line=true", "monitoring.enabled=false")
    assert list(run.glob("attempts/1/usage-*")) == []


def test_samples_add_up_over_time_gpus_and_attempts(tmp_path):
    run = Run(tmp_path)

    def attempt(number, *rows):
        run.attempt(number).dir.mkdir(parents=True)
        samples = [{"time": time, "node": "n1", "gpus": [{"gpu": 0, **reading}]} for time, reading in rows]
        files.append_json_lines(run.attempt(number).usage_file(0), samples)

    # 100 s at 20% with a counter; then 400 s with a counter that was reset, the last 300 of them idle.
    attempt(1, (0, {"use_percent": 0, "energy_j": 500}), (100, {"use_percent": 20, "energy_j": 4100}))
    reset = [(1000, 0, 9), (1050, 100, 5), (1100, 0, 6), (1400, 0, 7)]
    attempt(2, *((time, {"use_percent": use, "energy_j": count, "power_w": 81}) for time, use, count in reset))
    usage = usage_of(run, 300)
    assert usage.metrics == pytest.approx({"gpu_use_percent": 14, "gpu_power_w": 81, "gpu_energy_kwh": 0.01})
    assert (usage.idle, usage_of(run, 301).idle) == (["GPU 0 on n1 was idle for 5m"], [])
    attempt(3, *((time, {"use_percent": 1}) for time in range(5)))
    assert usage_of(run, 301).idle == ["GPU 0 on n1 was idle throughout"]
