"""`doctor --gpu` on the CPU, where it takes the same steps with tiny models."""

import itertools
import json
from unittest import mock

import pytest

from support.user import read_json

pytestmark = pytest.mark.slow


@pytest.mark.slowest
def test_a_job_of_two_nodes_takes_every_step_with_no_model_and_leaves_one_file(member, tmp_path):
    member.env["HF_HOME"] = str(tmp_path / "nothing-downloaded")
    findings = member.json("doctor", "--gpu", "cluster=slurm", "resources.gpus_per_node=0")["findings"]
    (run,) = (member.root / "runs").iterdir()
    report = read_json(run / "gpu-report.json")
    assert [(row["topic"], row["state"]) for row in report["findings"]] == [
        *[("fast paths", "ok")] * 5,
        *[("layouts", "ok")] * 2,
        ("layouts", "unchecked"),
        ("resume", "ok"),
        ("speed", "ok"),
        ("memory", "unchecked"),
        ("TRL", "ok"),
    ], json.dumps(findings, indent=1)
    assert findings[-13:-1] == report["findings"] and str(run / "gpu-report.json") in findings[-1]["text"]
    assert report["device"].startswith("CPU") and "torch" in report["versions"]
    assert ("all-reduce", "ok") in [(row["topic"], row["state"]) for row in findings]


@pytest.mark.parametrize("broken", ["training or LoRA", "decoding"])
def test_a_wrong_fast_path_is_an_error(monkeypatch, broken):
    import torch

    from batchyard.launch.gpu_check.fast_paths import check_fast_paths
    from batchyard.models import decoding, fusing

    if broken == "decoding":
        monkeypatch.setattr(decoding._Slots, "copy", lambda *_: None)
    else:
        monkeypatch.setitem(fusing._ACTIVATIONS, "SiLUActivation", (torch.nn.functional.silu, torch.mul))
    finding = next(check_fast_paths(torch.device("cpu"), torch.bfloat16))
    assert finding.state == "error" and f"Do not trust {broken} here" in finding.text


def test_a_fast_path_that_gives_way_is_a_warning(monkeypatch):
    import torch

    from batchyard.launch.gpu_check.fast_paths import check_fast_paths
    from batchyard.models import decoding

    idle = mock.Mock(side_effect=lambda *_: mock.MagicMock())
    for name in ("torch.cuda.current_stream", "torch.cuda.stream", "batchyard.models.graphs._side_stream"):
        monkeypatch.setattr(name, idle)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock(side_effect=RuntimeError("no capture")))
    monkeypatch.setattr(decoding, "can_capture", lambda model: True)
    warning, verdict = itertools.islice(check_fast_paths(torch.device("cpu"), torch.float32), 2)
    assert (warning.state, warning.text) == ("warning", "llama: Decoding does without CUDA graphs: no capture.")
    assert verdict.state == "ok"


def test_a_run_that_fails_is_told_by_its_reason(tmp_path):
    import torch

    from batchyard.launch.gpu_check.workspace import Workspace
    from batchyard.spec.errors import RunError

    with pytest.raises(RunError, match=r"trainer\.max_steps=many"):
        Workspace(tmp_path, torch.device("cpu")).train("bad", ["experiment=mt-train", "trainer.max_steps=many"])
