"""`conf/check_names.yaml` lists the names that the source gives its findings."""

import ast
import re

import yaml

from batchyard.hpc_tech.placement import LIMIT_CHECKS

from support.user import REPO

CHECK_ARGUMENT = 4
FOLDERS = ("batchyard", "data_tools", "evaluation", "hpc_tech", "slurm", "training")


def names_in(source):
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        values = [keyword.value for keyword in call.keywords if keyword.arg == "check"]
        if ast.unparse(call.func).endswith("Problem"):
            # After a starred argument, any later one may be the name.
            is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
            values += call.args[1:] if is_starred else call.args[CHECK_ARGUMENT : CHECK_ARGUMENT + 1]
        for node in (node for value in values for node in ast.walk(value)):
            if isinstance(node, ast.Constant) and re.fullmatch(r"\S+", str(node.value or "")):
                yield str(node.value)


def test_the_list_has_every_name_and_no_other():
    sources = (path.read_text() for folder in FOLDERS for path in (REPO / folder).rglob("*.py"))
    found = {name for source in sources if "Problem(" in source for name in names_in(source)}
    assert yaml.safe_load((REPO / "conf/check_names.yaml").read_text()) == sorted({*found, *LIMIT_CHECKS})
