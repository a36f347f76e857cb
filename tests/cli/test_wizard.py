"""The wizard, answered through a real pseudo-terminal."""

import io
import re
import shlex
import sys

import pexpect
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from batchyard.cli.wizard.asking import selection
from batchyard.cli.wizard.device import detect_device
from batchyard.cli.wizard.interview import override_for
from batchyard.launch.compose.overrides import parse_override

from support.fake_primus import write_checkout
from support.user import all_logs

TOKEN = "hf_" + "w" * 34


class Terminal:
    def __init__(self, user, *words, **variables):
        env = {name: value for name, value in user.env.items() if name not in ("HF_TOKEN", "VISUAL", "PRIMUS_PATH")}
        arguments = [str(user.main), "wizard", *words]
        self.child = pexpect.spawn(
            sys.executable,
            arguments,
            cwd=user.cwd,
            env=env | variables,
            encoding="utf-8",
            timeout=120,
            dimensions=(50, 200),
        )
        self.child.logfile_read = self._screen = io.StringIO()
        self.child.delaybeforesend = None

    def answer(self, question, *answers):
        """Further answers go to the same question, asked again."""
        for answer in answers:
            self.child.expect(rf"{re.escape(question)}[^\n]*: $")
            self.child.sendline(answer)

    def end(self, status):
        self.child.expect(pexpect.EOF)
        self.child.close()
        screen = self._screen.getvalue().replace("\r\n", "\n")
        assert self.child.exitstatus == status and "Traceback" not in screen, screen
        return screen


def program(user, name, script):
    path = user.write(f"bin/{name}", f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def rocminfo(user, product, architecture):
    agents = [("AMD EPYC 9575F", "AMD EPYC 9575F"), (architecture, product)]
    said = "".join(f"  Name:      {name}\n  Marketing Name:   {marketed}\n" for name, marketed in agents)
    return program(user, "rocminfo", f"printf '{said}'").parent


@pytest.mark.slow
def test_experiments_run_in_turn_and_the_printed_command_does_the_same(user):
    lines = {
        "a-fails": "exit 3",
        "b-edited": "echo before",
        "c-unchosen": "true",
        "d-sees": 'echo "${#HF_TOKEN} <$EMPTY> <$LIST>"',
    }
    for name, line in lines.items():
        tree = {"defaults": [{"override /action": "command"}], "command": {"line": line.replace("${", "\\${")}}
        user.write(f"conf/experiment/0{name}.yaml", f"# About {name}.\n{yaml.dump(tree)}")
    original = (user.cwd / "conf/experiment/0b-edited.yaml").read_text()

    terminal = Terminal(user, EDITOR="sed -i s/before/after/")
    terminal.answer("Choose one", "7", "3")
    terminal.answer("Run which?", "", "2-1", "1-2, 4")
    terminal.answer("View which?", "1")
    terminal.answer("Edit a copy of which?", "2")
    terminal.answer("Choose one", "")
    terminal.answer("next", "no equals sign", "trainer.sed=1", "params.size=2", "")
    terminal.answer("next", "EMPTY=", "LIST=1,2 'č'", "1BAD=1", "MY_TOKEN=x", "")
    terminal.answer("Hugging Face token", TOKEN)
    terminal.answer("next", "~trainer.sed", "")
    terminal.answer("Start?", "maybe", "")
    screen = terminal.end(status=1)

    for said in (
        "About c-unchosen",
        "line: exit 3",
        "Did you mean trainer.seed?",
        "Would run 3 runs",
        "A secret would be",
    ):
        assert said in screen
    assert re.search(r"^0a-fails-\w+ .* failed\n0b-edited-edit1-\w+ .* completed.*\n0d-sees", screen, re.M)
    _, edited, sees = sorted((user.root / "runs").iterdir())
    assert (all_logs(edited), all_logs(sees)) == ("after\n", "37 <> <1,2 'č'>\n")
    assert (user.cwd / "conf/experiment/0b-edited.yaml").read_text() == original
    assert TOKEN not in screen and not any(
        TOKEN.encode() in path.read_bytes() for path in user.cwd.rglob("*") if path.is_file()
    )

    *_, advice, command = screen.splitlines()
    assert "export HF_TOKEN" in advice
    again = user.json(*shlex.split(command)[2:], "dry_run=true")
    assert [row["id"] for row in again] == sorted(path.name for path in (user.root / "runs").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("key", "status"), [("c", 130), ("d", 2)])
def test_leaving_starts_nothing(user, key, status):
    terminal = Terminal(user)
    terminal.answer("Choose one", "batchyard")
    terminal.child.expect_exact("or all): ")
    terminal.child.sendcontrol(key)
    terminal.end(status)
    assert not user.root.exists()


@pytest.mark.parametrize(
    ("product", "architecture", "expected"),
    [
        ("AMD Instinct MI325X", "gfx942", "MI325X"),
        ("AMD Instinct MI350X", "gfx950", "MI355X"),
        ("AMD Radeon Graphics", "gfx942", "MI300X"),
        ("AMD Instinct MI250X/MI250", "gfx90a", None),
    ],
)
def test_the_device_is_found_by_product_and_else_by_architecture(user, monkeypatch, product, architecture, expected):
    monkeypatch.setenv("PATH", str(rocminfo(user, product, architecture)))
    assert detect_device(["MI300X", "MI325X", "MI355X"]) == expected


def test_selections():
    assert [selection(text, 8) for text in ("1,3,5", "4-8", "ALL", "8 2 - 3, 2", "none")] == [
        [0, 2, 4], [3, 4, 5, 6, 7], list(range(8)), [7, 1, 2], [],
    ]  # fmt: skip
    for text in ("", "0", "9", "5-4", "1-9", "1,,2", "-1", "one"):
        with pytest.raises(ValueError, match="from 1 to 8"):
            selection(text, 8)


@given(st.lists(st.text(alphabet="a1,'\"\\ č${}=[(", min_size=1, max_size=6), min_size=1, max_size=3))
@example([""])
@example(["null"])
@example(["${env.X}", "a\\", "\\'"])
def test_typed_values_reach_the_run_unchanged(values):
    assert list(parse_override(override_for("env.X", values), {}).values()) == values


@pytest.mark.slow
def test_primus_configs_run_from_copies(user):
    checkout = write_checkout(user.cwd / "Primus, old")
    folder = checkout / "examples/megatron/configs/MI355X"
    user.write(folder / "wide.yaml", "extends:\n  - tiny.yaml\nexp_name: before\n")
    user.write(folder.with_name("MI300X") / "other.yaml", "")
    before = {path: path.read_bytes() for path in checkout.rglob("*.yaml")}
    path = f"{rocminfo(user, 'AMD Radeon Graphics', 'gfx950')}:{user.env['PATH']}"

    terminal = Terminal(user, "cluster=local", EDITOR="sed -i s/before/after/", PATH=path, HF_TOKEN=TOKEN)
    terminal.answer("Choose one", "megatron")
    terminal.answer("Primus's folder", "", "Primus, old")
    terminal.answer("Run which?", "all")
    terminal.answer("View which?", "")
    terminal.answer("Edit a copy of which?", "2")
    terminal.answer("next", "global_batch_size=32", "resources.gpus_per_node=4", "")
    terminal.answer("next", "HSA_NO_SCRATCH_RECLAIM=1", "")
    terminal.answer("Start?", "yes")
    screen = terminal.end(status=0)

    assert "Configs for MI355X" in screen and re.search(r"tokens/s/GPU +TFLOP/s/GPU.*step ms", screen, re.S)
    specs = [yaml.safe_load(path.read_text()) for path in user.root.glob("runs/*/spec.yaml")]
    assert {(spec["primus"]["options"]["global_batch_size"], spec["placement"]["gpus_per_node"]) for spec in specs} == {
        (32, 4)
    }
    assert {spec["primus"]["content"].get("exp_name") for spec in specs} == {None, "after"}
    assert {path: path.read_bytes() for path in checkout.rglob("*.yaml")} == before
    assert [row["skipped"] for row in user.json(*shlex.split(screen.splitlines()[-1])[2:], "dry_run=true")] == [
        True
    ] * 2


@pytest.mark.slow
def test_an_unknown_device_is_asked_for_and_declining_still_gives_the_command(user):
    checkout = write_checkout(user.cwd / "Primus")
    terminal = Terminal(
        user, PRIMUS_PATH=str(checkout), ROCM_PATH=str(user.cwd), PATH=str(rocminfo(user, "", "gfx90a"))
    )
    terminal.answer("Choose one", "2")
    terminal.answer("Primus's folder", "")
    terminal.answer("Choose one", "mi355x")
    for question, answer in (("Run which?", "1"), ("View which?", ""), ("Edit a copy", ""), ("Choose one", "local")):
        terminal.answer(question, answer)
    terminal.answer("next", "training.steps=6", "name=short", "", "")
    terminal.answer("Hugging Face token", "")
    terminal.answer("Start?", "no")
    assert shlex.split(terminal.end(status=0).splitlines()[-1])[2:] == [
        "action=primus",
        f"primus.path={checkout}",
        "primus.backend=torchtitan",
        "primus.config=examples/torchtitan/configs/MI355X/tiny.yaml",
        "primus.options.training.steps=6",
        "name=short",
    ]
    assert not user.root.exists()
