import pytest

from batchyard.slurm.options import gpus_in_gres
from batchyard.slurm.profile import describe_nodes


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu", 1), ("gpu:4", 4), ("gpu:a100", 1), ("gpu:2080:4", 4), ("gpu:a100:2,gpu:v100:2", 4), ("gres/gpu:2", 2),
        ("tmpfs:10g,gpu:1g.5gb:7", 7), ("gpu:a100:no_consume:3", 3), ("gpumem:8", 0), ("(null)", 0),
    ],
)  # fmt: skip
def test_gpus_are_counted_over_all_entries(gres, gpus):
    assert gpus_in_gres(gres) == gpus


def test_a_draft_names_the_gpus_type_only_where_a_partition_mixes_them():
    same = [["32", "64000", "gpu:a100:4(S:0,1),tmpfs:10"], ["64", "64000", "gpu:a100:8"]]
    assert describe_nodes(same) == [{"gpus": 4, "gpu": "a100", "cores": 32, "memory_gb": 62}]
    mixed = describe_nodes([*same, ["8", "64000+", "gpu:2080:2,gpu:mi210:1"], ["8", "1024", "(null)"]])
    found = [(node["gpu_type"], node["gpus"], node.get("vendor")) for node in mixed]
    assert found == [("a100", 4, None), ("2080", 2, None), ("mi210", 1, "amd")]
