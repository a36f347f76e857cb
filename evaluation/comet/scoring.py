"""Score sentences with COMET, by running `program.py` in COMET's own environment."""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchyard.evaluation.judges import Judges, Sentences
from batchyard.hpc_tech import side_environments
from batchyard.models import comet_checkpoints
from batchyard.models.comet_checkpoints import Checkpoint
from batchyard.runs.programs import Program
from batchyard.spec.errors import Refused
from batchyard.spec.memo import remembered
from batchyard.spec.metrics import checkpoint_name

# Variables that would make Lightning join the job's other ranks.
_LAUNCHER_VARIABLES = re.compile(r"SLURM_.*|PMIX?_.*|OMPI_.*|TORCHELASTIC_.*|MASTER_.*|(\w+_)?(RANK|WORLD_SIZE)")


def score(metric: str, systems: Sequence[Sentences], judges: Judges) -> tuple[list[list[float]], str]:
    """Return each system's sentence scores, and the metric's signature. The model is loaded once for all systems."""
    name, pinned = checkpoint_name(metric, judges.metric_models), judges.fingerprints.get(metric)
    checkpoint = comet_checkpoints.find(metric, name, pinned, online=True)
    comet_checkpoints.require_files(checkpoint, online=True)
    version = checkpoint.version(judges.root, remember=False)
    if pinned and version != pinned:
        raise Refused(checkpoint.problem("changed after submission", "Restore it, or submit again."))
    has_references = "ref" in checkpoint.inputs and None not in systems[0].references
    if checkpoint.needs_references and not has_references:
        raise Refused(checkpoint.problem("needs references", "Give them, or use cometkiwi, which needs none."))
    if "src" in checkpoint.inputs and None in systems[0].sources:
        raise Refused(checkpoint.problem("needs the sources", "Add --source FILE."))

    known = _score_cache(checkpoint.weights)
    systems = [one if has_references else one._replace(references=(None,) * len(one.sources)) for one in systems]
    if new := [one for one in dict.fromkeys(systems) if one not in known]:
        python = judges.environments.get("comet") or side_environments.make_here("comet")
        answer = _run_program(python, checkpoint, [list(_samples(one)) for one in new])
        known |= {one: (scores, answer["version"]) for one, scores in zip(new, answer["scores"], strict=True)}
    inputs = "+".join(part for part in ("src", "ref" * has_references) if part in checkpoint.inputs)
    signature = f"model:{checkpoint.label}@{version[:10]}|inputs:{inputs}|fp16|comet:{known[systems[0]][1]}"
    return [known[one][0] for one in systems], signature


@remembered
def _score_cache(weights: Path) -> dict[Sentences, tuple[list[float], str]]:
    """Return this checkpoint's cache of scores, which saves scoring a baseline again for each run compared with it."""
    return {}


def _samples(sentences: Sentences) -> Iterator[dict[str, str]]:
    for source, hypothesis, reference in zip(*sentences, strict=True):
        sample = {"src": (source or "").strip(), "mt": hypothesis.strip()}
        yield sample if reference is None else sample | {"ref": reference.strip()}


def _run_program(python: str, checkpoint: Checkpoint, systems: list[list[dict[str, str]]]) -> dict[str, Any]:
    """Run `program.py` with COMET's Python, and return its answer: the scores and the package's version."""
    encoder, gpu = comet_checkpoints.download(checkpoint), 0
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
        torch.cuda.empty_cache()
    request = {"checkpoint": str(checkpoint.weights), "encoder": str(encoder), "gpu": gpu, "systems": systems}
    env = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLES.fullmatch(name)}
    # Keep whatever the program prints out of the command's own output, which may be JSON.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        asked, answered = Path(folder, "request.json"), Path(folder, "answer.json")
        asked.write_text(json.dumps(request))
        command = [python, "-I", str(Path(__file__).with_name("program.py")), str(asked), str(answered)]
        with Program("COMET", command, env | {"HF_HUB_OFFLINE": "1"}) as program:
            while (status := program.status()) is None:
                time.sleep(0.1)
            if status:
                raise program.failure()
        return json.loads(answered.read_bytes())
