import pytest

from batchyard.slurm.options import gpus_in_gres


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu", 1), ("gpu:4", 4), ("gpu:a100", 1), ("gpu:2080:4", 4), ("gpu:a100:2,gpu:v100:2", 4), ("gres/gpu:2", 2),
        ("tmpfs:10g,gpu:1g.5gb:7", 7), ("gpu:a100:no_consume:3", 3), ("gpumem:8", 0), ("(null)", 0),
    ],
)  # fmt: skip
def test_gpus_are_counted_over_all_entries(gres, gpus):
    assert gpus_in_gres(gres) == gpus
