"""Actions are plug-ins: a user's can do all that a shipped one can, and the core knows none by name."""

import ast
import json
from pathlib import Path

import pytest
import yaml

from support.user import REPO, result

SETTINGS = """
from batchyard import Settings

class Inventing(Settings):
    pairs: int = 3
    loud: bool = False
    OUTSIDE_ID = ("loud",)
"""
ACTION = """
import json
from pathlib import Path
from batchyard import model_path

def run(spec, context):
    width = json.loads(Path(model_path(spec), "config.json").read_text())["hidden_size"]
    rows = [{"en": f"The number {n} is small.", "hr": f"Broj {n} je malen."} for n in range(spec.inventing.pairs)]
    (context.run_dir / "pairs.jsonl").write_text("".join(json.dumps(row) + "\\n" for row in rows))
    return {"width": width, "invented": len(rows)}
"""
FILE = """
settings: {inventing: "inventing_settings:Inventing"}
reads: [model]
uses: []
leaves: [data]
data_file: pairs.jsonl
table: {name: inventions, columns: {invented: pairs made}}
"""
PIPELINE = """
pipeline:
  first:  {experiment: mt-train, trainer: {max_steps: 1}}
  invent: {action: invent, model: {name: "from:first"}, inventing: {pairs: 20}}
  learn:  {experiment: mt-train, data: {path: "from:invent", validation: 0}, trainer: {num_train_epochs: 1, global_batch_size: 5}}
"""


@pytest.fixture
def invent(user, tiny_model):
    user.write("inventing_settings.py", SETTINGS)
    return user.own_action(ACTION, "invent", FILE), f"model.name={tiny_model}"


@pytest.mark.slow
def test_a_users_section_is_typed_and_counts_in_the_id(user, invent):
    def planned_id(*words):
        return user.json(*invent, *words, "dry_run=true")[0]["id"]

    assert planned_id() == planned_id("inventing.loud=true") != planned_id("inventing.pairs=4")
    refusal = user.run(*invent, "inventing.pairs=many", "inventing.lod=true", status=2).stderr
    assert "inventing.pairs=many: must be a valid integer" in refusal and "Did you mean inventing.loud?" in refusal


@pytest.mark.slow
def test_a_users_action_takes_a_model_leaves_data_and_has_its_own_table(user, invent, tiny_model):
    user.write("conf/experiment/chain.yaml", PIPELINE)
    _, invented, learned = (Path(row["dir"]) for row in user.json("experiment=chain", invent[1]))
    width = json.loads((tiny_model / "config.json").read_text())["hidden_size"]
    assert result(invented) == {"width": width, "invented": 20}
    assert result(learned)["steps"] == 4
    # Looking at a run needs none of its action's code.
    (user.cwd / "inventing_settings.py").unlink()
    table = next(table for table in user.run("report", "chain").stdout.split("\n\n") if f" {invented.name} " in table)
    assert table.split()[:4] == ["name", "id", "pairs", "made"] and learned.name not in table


def test_the_core_names_no_shipped_action():
    """Neither in a comparison or a table, nor by importing its folder."""
    files = [yaml.safe_load(path.read_text()) for path in (REPO / "conf/action").glob("*.yaml")]
    actions = [file.get("action", file) for file in files]
    names = {action["name"] for action in actions}
    modules = {action["run"].partition(":")[0] for action in actions if "run" in action}
    homes = tuple(module.removesuffix(".action") for module in modules)
    # Commands that exist to write an action's config, or to run one, may know it.
    knowing = (
        *homes,
        # It offers `train`, and imports that only when it is asked for.
        "batchyard.__init__",
        "batchyard.cli.wizard",
        "batchyard.cli.eurohpc",
        "batchyard.launch.gpu_check",
        "batchyard.launch.doctor",
    )
    found = []
    for folder in ("batchyard", "hpc_tech", "slurm", "hydra_plugins"):
        for path in (REPO / folder).rglob("*.py"):
            module = ".".join(path.relative_to(REPO).with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_text())) if not module.startswith(knowing) else ():
                is_import = isinstance(node, ast.ImportFrom) and not module.startswith("batchyard.cli.")
                if is_import and f"{node.module}.".startswith(tuple(f"{home}." for home in homes)):
                    found.append(f"{module}: {node.module}")
                if isinstance(node, ast.Compare | ast.Dict | ast.Match):
                    named = {it.value for it in ast.walk(node) if isinstance(it, ast.Constant)} & names
                    # These are also the names of other things: a check, a request's field.
                    is_of_action = "action" in ast.unparse(node) or "kind" in ast.unparse(node)
                    found += [f"{module}: {name}" for name in named if name != "command" or is_of_action]
    assert len(names) > 8 and found == []
