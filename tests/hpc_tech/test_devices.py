"""Which GPU a rank takes, with stand-ins for what the driver says."""

import os
from types import SimpleNamespace

import pytest

from batchyard.spec.errors import RunError

pytestmark = pytest.mark.slow


@pytest.fixture
def take(monkeypatch):
    import torch

    from batchyard.hpc_tech import devices

    def as_last_rank(visible, ranks, capability=(8, 0), built_for=("sm_75", "sm_90a", "compute_120")):
        answers = {"device_count": visible, "get_arch_list": built_for, "get_device_capability": capability}
        for name, answer in (answers | {"get_device_name": "Tesla V100", "set_device": None}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setenv("LOCAL_RANK", str(ranks - 1))
        node = SimpleNamespace(gpus_per_node=8, ranks_per_node=ranks)
        spec = SimpleNamespace(resources=node, placement=node, cluster=SimpleNamespace(scheduler="slurm"))
        return devices._select_device(spec, SimpleNamespace(local_rank=ranks - 1)).index

    return as_last_rank


@pytest.mark.parametrize(("visible", "ranks", "index"), [(8, 8, 7), (8, 4, 3), (1, 8, 0), (2, 4, 0)])
def test_a_rank_takes_its_own_gpu_and_tells_the_libraries(take, visible, ranks, index):
    assert take(visible, ranks) == index == int(os.environ["LOCAL_RANK"])


def test_a_gpu_older_than_torchs_build_is_refused(take):
    with pytest.raises(RunError, match="no kernels for Tesla V100"):
        take(8, 8, capability=(7, 0))
    assert take(8, 8, capability=(9, 0), built_for=("gfx90a", "gfx942")) == 7
