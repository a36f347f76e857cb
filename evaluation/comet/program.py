"""Score sentences as `comet-score` does. It runs in COMET's environment, and imports nothing of batchyard's.

Its arguments are a JSON file with the request, and the file to write the answer to.
"""

import functools
import importlib.metadata
import json
import logging
import sys
import types
import warnings
from pathlib import Path
from typing import Any

# Packages to hide from imports. Lightning would start MPI, and the others' versions suit Transformers 5, not the
# Transformers 4 that COMET needs.
_UNWANTED = ("mpi4py", "accelerate", "peft", "deepspeed", "bitsandbytes", "kernels", "torchvision", "torchao")
# The same as in `comet-score`. In fp16, another batch size would change the scores' last digits.
_BATCH_SIZE = 16


def _load(checkpoint: str, encoder: str) -> Any:
    from comet import models

    # The checkpoint names its encoder by the path that it had in training, so point it at the local copy.
    for name, kind in models.str2model.items():
        load = functools.partial(kind.load_from_checkpoint, pretrained_model=encoder)
        models.str2model[name] = types.SimpleNamespace(load_from_checkpoint=load)
    try:
        return models.load_from_checkpoint(checkpoint, local_files_only=True).eval().half()
    except Exception as error:
        sys.exit(f"{type(error).__name__} in loading {checkpoint}: {' '.join(str(error).split())[:300]}")


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    import comet  # noqa: F401
    import torch

    for name in list(logging.root.manager.loggerDict):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_float32_matmul_precision("high")
    model = _load(request["checkpoint"], request["encoder"])
    place = {"gpus": 1, "devices": [request["gpu"]]} if torch.cuda.is_available() else {"gpus": 0}
    options = {"batch_size": _BATCH_SIZE, "num_workers": 0, "progress_bar": False, **place}
    scores = [model.predict(samples, **options).scores for samples in request["systems"]]
    return {"scores": scores, "version": importlib.metadata.version("unbabel-comet")}


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]
    warnings.simplefilter("ignore")
    Path(sys.argv[2]).write_text(json.dumps(_answer(json.loads(Path(sys.argv[1]).read_bytes()))))
