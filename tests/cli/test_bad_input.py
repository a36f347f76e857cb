"""Files that are too large or cannot be used, and text that would drive a terminal."""

import os
import subprocess
import sys

import pytest

from batchyard.hpc_tech.staging import wheelhouse
from batchyard.launch.remote import hub
from batchyard.launch.remote.inputs import HubInput
from batchyard.spec.errors import Refused


def nested(first, next_one, levels=12):
    lines = [f"l0: {first}", *(f"l{n}: {next_one.format(n=n, last=n - 1)}" for n in range(1, levels))]
    return "params:\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (nested("&l0 [a, a]", "&l{n} [" + "*l{last}, " * 9 + "]"), "with its aliases written out"),
        (nested("&l0 {a: 1}", "&l{n} {{<<: [" + "*l{last}, " * 9 + "]}}"), "with its aliases written out"),
        (nested("text", "'" + "${{params.l{last}}}" * 9 + "'"), "its interpolations add over"),
        (nested("''", "'" + "${{.l{last}}}" * 9 + "'"), "its interpolations add over"),
        (nested("[a]", "[" + "'${{oc.select:params.l{last}}}', " * 9 + "]"), "its interpolations add over"),
        (nested("a", "'${{params.l{last}}}'", 500), "interpolations"),
        ("params: " + "[" * 50 + "]" * 50, "levels deep"),
    ],
    ids=["aliases", "merges", "strings", "relative", "resolver", "chain", "deep"],
)
def test_a_config_that_explodes_is_refused(user, cli, text, said):
    user.write("conf/experiment/big.yaml", text)
    assert said in cli("action=command", "command.line=true", "experiment=big", "dry_run=true", status=2).stderr


def test_ordinary_aliases_and_interpolations_are_far_from_the_limits(user, planned):
    user.write("conf/experiment/fine.yaml", nested("&l0 ab", "&l{n} ['${{params.l{last}}}', *l0]", 8))
    (spec,) = planned("action=command", "command.line=true", "experiment=fine")
    assert spec["params"]["l2"] == [["ab", "ab"], "ab"]


@pytest.mark.slow
def test_a_root_that_cannot_be_used_is_named(user, cli):
    (row,) = user.json("action=command", "command.line=false", status=1)
    # Root may read and write anything, unless it gives that up.
    plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    writers = [("resume", row["id"]), ("action=command", "command.line=true")]
    for mode, commands in (("a-w", writers), ("a-rwx", [("status",), ("logs",), ("clean",), ("report",), *writers])):
        subprocess.run(["chmod", "-R", mode, user.root], capture_output=True)
        for words in commands:
            said = user.run(*words, launcher=(*plain, sys.executable), status=2).stderr
            assert str(user.root) in said and "Traceback" not in said, said
    subprocess.run(["chmod", "-R", "u+rwX", user.root], check=True)
    assert "is a file" in cli("status", "--root", user.write("file", ""), status=2).stderr


@pytest.mark.slow
def test_a_runs_text_does_not_drive_the_terminal(user, cli):
    text = "\x1b]0;title\x07\x1b[2J\x9bH"
    action = user.own_action(f"def run(spec, context):\n    print('\\x1b[31mred')\n    raise ValueError({text!r})")
    shown = [user.run(action, f"params.a=1,'{text}'", status=1), cli("status"), cli("logs"), cli("report")]
    for done in shown:
        assert not {"\x1b", "\x07", "\x9b"} & set((done.stdout + done.stderr).replace("\x1b[31m", ""))
    assert "\x1b[31mred" in shown[2].stdout and "\\x1b[2J" in shown[1].stdout


@pytest.mark.parametrize("said", ["dns error: failed to lookup address", "Temporary failure in name resolution"])
def test_an_index_out_of_reach_is_not_taken_for_a_conflict(said):
    with pytest.raises(Refused, match=r"^The package index cannot be reached"):
        wheelhouse._run(["bash", "-c", f"echo {said} >&2; exit 2"], {}, "No set of packages fits")


def test_any_failed_download_is_a_refusal(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr(hub.hub, "snapshot_download", fail)
    with pytest.raises(Refused, match="cannot be downloaded: Data processing error"):
        list(hub.download(HubInput("model", "nobody/nothing")))
