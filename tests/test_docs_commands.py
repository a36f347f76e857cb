"""Every command in the manual, in a project that has the files and the runs that the pages speak of.

What would start a job is a dry run. What needs a site is parsed and its spec planned: test_story.py runs those.
"""

import argparse
import glob
import gzip
import importlib
import json
import re
import shutil

import pytest

from support import corpora, fake_primus, format_1, manual
from support.user import REPO

# Their commands are run by test_story.py, cli/test_eurohpc.py and test_docs.py.
ELSEWHERE = ("docs/tutorial.md", "docs/eurohpc-llm-bench.md", "docs/checks.md")
# In place of what the project lacks: a run on a cluster, a gated model, and Primus's own configs.
ADDED = {
    "docs/recovery.md": ["cluster=slurm"],
    "docs/serving.md": ["skip_checks=[model]"],
    "docs/primus.md": ["skip_checks=[primus-options,parallelism]"],
}
BASELINE = "mt-eval-0123456789"
TORCHTITAN = "step: {0}  loss: 8.1  grad_norm: 1.0  memory: 1.00GiB(1.00%)  tps: 1,000  tflops: 1.00  mfu: 1.00%\n"


@pytest.fixture
def project(user, monkeypatch, cli):
    format_1.copy_project(user)
    format_1.as_if_never_moved(user)
    shutil.copytree(user.root / "runs" / format_1.SCORED, user.root / "runs" / BASELINE)
    monkeypatch.setenv("HOME", str(user.cwd))
    monkeypatch.setenv("SBATCH_ACCOUNT", "my_project")
    for config in REPO.glob("conf/model/*.yaml"):
        user.write(f"conf/model/{config.name}", "name: tiny")
    pairs = corpora.sample_pairs()
    tables = {
        "corpus.tsv": "plain.tsv",
        "corpus.tmx": "memory.tmx",
        "MaCoCu-hr-en.sent.txt": "MaCoCu-hr-en.sent.txt",
    }
    for name, kind in tables.items():
        text = user.write(name, corpora.TEXT_FORMATS[kind](pairs)).read_bytes()
        (user.cwd / f"{name}.gz").write_bytes(gzip.compress(text))
    user.write("export.csv", corpora.TEXT_FORMATS["commas.csv"]([("Izvornik", "Prijevod"), *pairs]).partition("\n")[2])
    user.write("crawl/part-0.jsonl.zst", "".join(json.dumps({"en": en, "hr": hr}) + "\n" for en, hr in pairs))
    # The stored runs have trained on the first of them.
    english, croatian = corpora.TEXT_FORMATS["aligned"](pairs[50:])
    for stem in ("train", "test", "output", "reference", "first", "second", "other"):
        user.write(f"{stem}.en", english)
        user.write(f"{stem}.hr", croatian)
    user.write("test.txt", croatian)
    shutil.copy(REPO / "data_tools/samples/hr-text.txt", user.cwd / "wiki.hr.txt")
    # Not the pages on sites: their profiles name real hosts.
    for page in ("docs/scores.md", "docs/pipelines.md", "docs/scripts.md", "docs/extending.md"):
        manual.write_named_blocks(user, page)
    user.fake_command("ssh", "echo 'No test may contact a site.' >&2; exit 255")
    monkeypatch.setenv("PATH", user.env["PATH"])
    user.write("logs/titan.log", "".join(map(TORCHTITAN.format, range(1, 21))))
    checkout = fake_primus.write_checkout(user.cwd / "Primus")
    tiny = (checkout / "examples/megatron/configs/MI355X/tiny.yaml").read_text()
    for config in ("MI300X/llama3.1_8B", "MI355X/qwen3_8B"):
        user.write(f"Primus/examples/megatron/configs/{config}-BF16-pretrain.yaml", tiny)


def filled_in(words):
    sweep = max(path.name for path in format_1.STORED.glob("root/sweeps/*"))
    run = {"resume": format_1.STOPPED, "compare": format_1.SCORED}.get(words[0], format_1.FINISHED)
    names = {"RUN@STEP": f"{format_1.STOPPED}@6", "RUN": run}
    names |= {"SWEEP": sweep, "BASELINE": BASELINE, "BASE_MODEL": "tiny", "final-hr": format_1.FINISHED}
    names |= dict.fromkeys(("chain", "mt-recipe"), sweep) if words[0] in ("status", "report") else {}
    words = [re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[1]], word) for word in words]
    return [found for word in words for found in ("*" in word and glob.glob(word)) or [word]]  # noqa: PTH207


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.commands(page) and page not in ELSEWHERE])
def test_commands(page, project, cli):
    for first, *rest in map(filled_in, manual.commands(page)):
        at_site = first in ("stage", "doctor") or any(word.startswith("cluster=") for word in rest)
        if "=" in first or (first == "resume" and not at_site):
            cli(first, *rest, *ADDED.get(page, []), "dry_run=true")
        elif at_site:
            parser = argparse.ArgumentParser()
            importlib.import_module(f"batchyard.cli.commands.{first}").add_arguments(parser)
            takes_cluster = first in ("stage", "doctor", "fetch")
            parser.parse_intermixed_args([word for word in rest if takes_cluster or not word.startswith("cluster")])
            settings = [word for word in rest if "=" in word]
            cli(*(settings if first == "stage" else ["experiment=mt-train", *settings]), "--cfg", "job")
        else:
            cli(first, *rest)
