"""Train one tiny model in each precision and layout, stop and resume it, and compare the losses."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from batchyard.hpc_tech.ranks import usable_cores
from batchyard.launch.doctor import Finding
from batchyard.launch.gpu_check.workspace import Workspace, is_installed
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.errors import RunError

_STEPS, _STOP_AFTER = 30, 5
# The most that a step's loss may differ from that of one rank in fp32. fp16 skips steps while it finds its loss scale.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.2}


def check_layouts(workspace: Workspace, precision: str) -> Iterator[Finding]:
    job = [
        "experiment=mt-train", f"model.name={workspace.tiny_model.name}", f"trainer.max_steps={_STEPS}",
        "trainer.learning_rate=3e-4", "trainer.global_batch_size=8", "trainer.micro_batch_tokens=384",
    ]  # fmt: skip
    ranks = 2 if workspace.device.type == "cuda" and torch.cuda.device_count() > 1 else 1
    layouts: dict[str, list[str]] = {"DDP": []} if ranks > 1 else {}
    if has_deepspeed := is_installed("deepspeed"):
        layouts |= {"ZeRO-2": ["deepspeed=zero2"], "ZeRO-3 with offload": ["deepspeed=zero3_offload"]}

    def stop_and_resume() -> Run:
        saving = [*job, f"trainer.save_steps={_STOP_AFTER}", "trainer.save_total_limit=null"]
        workspace.train("resumed", saving, stop_after=_STOP_AFTER)
        return workspace.train("resumed", saving)

    # Importing takes most of each run's time, so they run in parallel.
    with ThreadPoolExecutor(usable_cores()) as pool:
        resumed = pool.submit(stop_and_resume)
        exact = pool.submit(workspace.train, "fp32", [*job, "model.precision=fp32"])
        runs = {precision: exact if precision == "fp32" else pool.submit(workspace.train, precision, job)}
        for name, overrides in layouts.items():
            runs[name] = pool.submit(workspace.train, name.split()[0], [*job, *overrides], ranks=ranks)

    for name in [name for name in runs if runs[name] is not exact]:
        label = f"{name} on {ranks} ranks" if name in layouts and ranks > 1 else name
        try:
            gap = _largest_gap(runs[name].result(), exact.result())
        except RunError as error:
            yield Finding("layouts", "error", f"{label}: {error}")
            continue
        text = f"{label}: {_STEPS} losses are within {gap:.1e} of one rank's in fp32."
        yield Finding("layouts", "ok" if gap <= _TOLERANCES[precision] else "error", text)
    if not has_deepspeed:
        yield Finding("layouts", "unchecked", "ZeRO, as DeepSpeed is not installed.")
    if ranks == 1:
        yield Finding("layouts", "unchecked", "Several ranks, as this process does not see two GPUs.")

    run = resumed.result()
    if len(attempts := run.attempts()) == 1:
        yield Finding("resume", "unchecked", "The run had ended before it could be stopped.")
        return
    gap, step = _largest_gap(run, runs[precision].result()), attempts[0].progress().get("saved_step")
    text = f"Stopped at step {step} of {_STEPS} and resumed: the losses are within {gap:.1e} of an unbroken run's."
    yield Finding("resume", "ok" if gap <= _TOLERANCES[precision] / 10 else "error", text)


def _largest_gap(*runs: Run) -> float:
    """Return the largest difference between two runs' losses at the same step."""
    one, other = ([row["loss"] for row in files.read_json_lines(run.metrics_file)] for run in runs)
    if not len(one) == len(other) == _STEPS:
        raise RunError(f"{len(one)} and {len(other)} steps were recorded, of {_STEPS}")
    return max(abs(first - second) for first, second in zip(one, other, strict=True))
