"""COMET and lm-evaluation-harness: small checkpoints and tasks, and what their own commands make of them."""

import json
import subprocess
import zipfile
from pathlib import Path

import yaml

from . import corpora
from .user import REPO, base_environment

# Lightning would start MPI, and the rest are for Transformers 5.
_COMET_SCORE = """
import sys
sys.modules.update(dict.fromkeys(("mpi4py", "accelerate", "peft", "deepspeed")))
from comet.cli.score import score_command
score_command()
"""


def _run(*command, cwd, env=None):
    env = base_environment() | {"HF_HOME": str(cwd / "their-cache")} | (env or {})
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def write_checkpoints(python, folder):
    _run(
        python,
        "-I",
        Path(__file__).with_name("tiny_comet.py"),
        REPO / "data_tools/samples/en-hr.tsv",
        folder,
        cwd=folder,
    )
    return folder


def checkpoint_files(kind="regression_metric", encoder="acme/encoder", **settings):
    """All that is looked at before the queue. It does not load."""
    settings |= {"class_identifier": kind, "pretrained_model": encoder}
    empty_archive = zipfile.stringEndArchive + bytes(18)
    return {"hparams.yaml": yaml.safe_dump(settings).encode(), "checkpoints/model.ckpt": empty_archive}


def comet_score(python, checkpoint, folder, sources, hypotheses, references=None):
    """Give what `comet-score` gives each sentence."""
    words = []
    for option, lines in {"-s": sources, "-t": hypotheses, "-r": references}.items():
        if lines:
            (path := folder / f"comet{option}.txt").write_text("".join(f"{line}\n" for line in lines))
            words += [option, path]
    words += ["--model", checkpoint / "checkpoints/model.ckpt", "--gpus", 0, "--to_json", "comet.json"]
    _run(python, "-I", "-c", _COMET_SCORE, *words, cwd=folder)
    (rows,) = json.loads((folder / "comet.json").read_text()).values()
    return [row["COMET"] for row in rows]


def questions():
    """Model-written: which of three sentences translates this one?"""
    pairs = corpora.sample_pairs()[:26]
    rows = (
        {"en": pairs[index + index % 3][0], "choices": [hr for _, hr in pairs[index : index + 3]], "gold": index % 3}
        for index in range(24)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_tasks(folder, **dataset):
    """The tasks `choose`, `write` and `read`, one of each kind, on a file beside them unless a data set is given."""
    folder.mkdir(exist_ok=True)
    if not dataset:
        (folder / "questions.jsonl").write_text(questions())
        dataset = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{folder}/questions.jsonl"}}}
    asking = {"doc_to_text": "{{en}}\n", "doc_to_target": "{{choices[gold]}}"}
    tasks = {
        "choose": asking | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "write": asking | {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}},
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "en", "num_fewshot": 0},
    }
    tasks["write"]["metric_list"] = [{"metric": "chrf"}]
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "test_split": "test", **dataset, **task}))
    return folder


def lm_eval(python, folder, *words):
    """Give the figures of the harness's own command, named as in a run's result."""
    _run(python, "-I", "-m", "lm_eval", *words, "--device=cpu", "--output_path=theirs", cwd=folder)
    results = json.loads(max(folder.glob("theirs/*/results_*.json")).read_text())["results"]
    return {
        f"{task}/{name.removesuffix(',none')}": value
        for task, figures in results.items()
        for name, value in figures.items()
        if isinstance(value, float)
    }
