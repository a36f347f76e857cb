"""Shell lines as runs of a pipeline, with launchers of their own, and with checkpoints of their own."""

import json
import shlex

import pytest
import yaml

from support.site import write_program
from support.toys import by_name
from support.user import all_logs, attempts, read_json, result, wait_until

pytestmark = pytest.mark.slow

LEONARDO = ("cluster=leonardo", "cluster.account=a", "resources.nodes=2")
RESULT = '"$BATCHYARD_RUN_DIR/result.json"'


def line(text):
    return "action=command", f"command.line={text}"


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        ("python train.py --launcher torchrun", 4),
        ("torchrun --nproc_per_node 4 train.py", 1),
        ("cd . && A=1 python -m torch.distributed.run --nnodes=2 train.py 2>&1 | tee log", 1),
        ("accelerate launch --num_processes 8 train.py", 1),
    ],
)
def test_a_launcher_runs_once_a_node_with_all_its_gpus(user, dry_run, text, tasks):
    user.write("train.py", "")
    script = dry_run(*line(text), *LEONARDO)[0]["script"]
    assert f"--ntasks-per-node={tasks}\n" in script and f"--cpus-per-task={32 // tasks}\n" in script
    assert "gpu:4" in script


@pytest.mark.parametrize(
    ("text", "better"),
    [
        ("srun -N 2 torchrun --nnodes 2 --rdzv_endpoint $head:29500 train.py --lr 1", "torchrun train.py --lr 1"),
        ("torchrun --standalone --nproc_per_node 4 train.py", "torchrun --nproc_per_node 4 train.py"),
        ("torchrun --nproc_per_node=8 train.py | tee log", "torchrun train.py | tee log"),
        ("torchrun --nnodes 4 --node_rank 0 train.py", "torchrun train.py"),
        ("accelerate launch --machine_rank 0 --main_process_ip $HEAD train.py", "accelerate launch train.py"),
        ("deepspeed --num_gpus 4 --hostfile hosts train.py --lr 1", "python train.py --lr 1"),
    ],
)
def test_a_launcher_that_does_not_fit_is_refused_with_a_line_that_does(user, cli, dry_run, text, better):
    user.write("train.py", "")
    assert f"se: {better} [launcher]" in cli(*line(text), *LEONARDO, "dry_run=true", status=2).stderr
    dry_run(*line(better), *LEONARDO)


def test_a_launcher_in_a_shell_script_needs_one_rank_a_node(user, cli, dry_run):
    user.write("train.py", "")
    user.write("go.sh", "torchrun train.py\n")
    fix = "resources.ranks_per_node=1 resources.gpus_per_node=4"
    assert f"Set {fix}." in cli(*line("bash go.sh"), *LEONARDO, "dry_run=true", status=2).stderr
    dry_run(*line("bash go.sh"), *LEONARDO, *fix.split())


def test_launchers_are_told_where_the_nodes_meet(member):
    """Stand-ins note what they get, and Accelerate's and torch's own parsers read that."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import config_from_args, parse_args

    member.write("train.py", "")
    write_program(member.cwd / "bin/torchrun", "env -0 >torchrun-$NODE_RANK")
    write_program(member.cwd / "bin/accelerate", 'shift; echo "$@" >accelerate-$NODE_RANK')
    text = "bin/torchrun train.py && bin/accelerate launch train.py --lr 1"
    run = member.submit(*line(text), "cluster=slurm", "resources.nodes=2", "resources.gpus_per_node=4")
    assert member.wait(run)["state"] == "completed", all_logs(run)
    met = set()
    for node in (0, 1):
        given = launch_command_parser().parse_args((member.cwd / f"accelerate-{node}").read_text().split())
        assert (given.num_machines, given.machine_rank, given.num_processes, given.multi_gpu) == (2, node, 8, True)
        assert given.training_script_args == ["--lr", "1"]
        with pytest.MonkeyPatch.context() as patch:
            for variable in (member.cwd / f"torchrun-{node}").read_text().split("\0"):
                if variable.startswith("PET_"):
                    patch.setenv(*variable.split("=", 1))
            config = config_from_args(parse_args(["train.py"]))[0]
        assert (config.max_nodes, config.rdzv_configs["rank"], config.nproc_per_node) == (2, node, 4)
        met |= {config.rdzv_endpoint, f"{given.main_process_ip}:{given.main_process_port}"}
    assert len(met) == 1


def test_a_lines_result_becomes_the_runs(cli, run_here):
    run = run_here(*line(f"""echo '{{"score": ${{params.x}}, "gap": NaN}}' >{RESULT}"""), "params.x=0.5")
    assert "0.5 kept" in all_logs(run_here(*line("echo ${params.x} ${UNSET:-kept}"), "params.x=0.5"))
    assert result(run) == {"score": 0.5, "gap": "NaN"}
    assert json.loads(cli("report", run.name, "--json").stdout)[0]["score"] == 0.5
    run = run_here(*line(f"echo 0.5, 0.7 >{RESULT}"))
    assert result(run) == {} and "holds no JSON object" in all_logs(run)


@pytest.mark.parametrize("written", ['{"score": 1}', '{"metrics": {"score": 1}}'])
def test_a_result_does_not_complete_a_line_that_fails(cli, written):
    cli(*line(f"echo {shlex.quote(written)} >{RESULT}; exit 1"), status=1)
    assert json.loads(cli("status", "--json").stdout)[0]["state"] == "failed"


@pytest.fixture
def lines(user):
    make = """echo '{"text": "${params.x}"}' >"$BATCHYARD_RUN_DIR/data.jsonl"; """
    make += """echo '{"errors": ${params.x}}' >""" + RESULT
    entries = {
        "make": {"command": {"line": make, "minimize": "errors"}, "params": {"x": 1}},
        "take": {
            "command": {"line": """cat "$BATCHYARD_DATA" best:make/data.jsonl "$FROM/data.jsonl" >taken"""},
            "data": {"path": "best:make"},
            "env": {"FROM": "best:make"},
        },
    }
    pipeline = {name: {"action": "command", **entry} for name, entry in entries.items()}
    user.write("conf/experiment/lines.yaml", yaml.safe_dump({"pipeline": pipeline}))
    return "experiment=lines", "pipeline.make.params.x=3,2,4", "root=a root's name"


def test_a_line_takes_the_best_by_another_lines_own_figure(user, lines):
    runs = by_name(user.json(*lines))
    assert [row["state"] for row in runs["make"] + runs["take"]] == ["completed"] * 4
    assert (user.cwd / "taken").read_text() == '{"text": "2"}\n' * 3


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("pipeline.make.command.minimize=null", "pipeline.make.command.maximize or .minimize"),
        ("pipeline.make.command.maximize=score", "maximize or minimize, not both"),
        ("pipeline.take.command.line=true", 'Pass it to the script as "$BATCHYARD_DATA"'),
        ("pipeline.take.command.line=cat $BATCHYARD_DATA from:mkae", "make"),
        ("pipeline.take.command.line=cat $BATCHYARD_DATA best:make@2", "names a step of a run"),
        ("pipeline.take.command.line=cat $BATCHYARD_DATA run:gone-0123456789", "has no run gone-0123456789"),
    ],
)
def test_what_a_line_could_not_take_is_refused(cli, lines, word, said):
    assert said in cli(*lines, word, "dry_run=true", status=2).stderr


def test_a_later_run_fails_in_words_where_a_line_left_no_model(cli, run_here):
    run = run_here(*line("true"))
    said = cli("experiment=mt-eval", f"model.name={run.name}", "dry_run=true", status=2).stderr
    assert "model.name" in said and "Traceback" not in said


# It saves when it is told to end, and takes a while over it.
FINDS_ITS_OWN = """
import os, signal, sys, time

def save(*_):
    time.sleep(1)
    print("saving", flush=True)
    open("saved", "w").close()
    sys.exit(143)

if not os.path.exists("saved"):
    signal.signal(signal.SIGTERM, save)
    open("ready", "w").close()
    time.sleep(200)
"""


def test_a_script_that_finds_its_own_checkpoints_is_run_again(member, cluster):
    member.write("own.py", FINDS_ITS_OWN)
    words = ("command.resumes=true", "cluster=slurm")
    run = member.submit(*line("python own.py | tee log && echo once >>ended"), *words)
    wait_until((member.cwd / "ready").exists)
    cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
    assert member.wait(run)["state"] == "completed", all_logs(run)
    first, _ = attempts(run)
    assert read_json(first / "stop.json") == "time" and "saving" in (first / "rank-0.log").read_text()
    assert (member.cwd / "ended").read_text() == "once\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [("pairs.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n'), ("own.bin", "\0\1"), ("own.jsonl", "{}\n")],
)
def test_a_scripts_data_may_have_any_form(user, dry_run, cli, tiny_model, name, content):
    user.write(name, content)
    own = {"action": "command", "command": {"line": "echo $BATCHYARD_DATA"}, "data": {"path": name}}
    test = {"experiment": "mt-eval", "model": {"name": "from:own"}}
    user.write("conf/experiment/mine.yaml", yaml.safe_dump({"pipeline": {"own": own, "test": test}}))
    first = dry_run("experiment=mine")[0]["id"]
    user.write(name, content * 2)
    assert dry_run("experiment=mine")[0]["id"] != first
    (user.cwd / name).unlink()
    assert "does not exist" in cli("experiment=mine", "dry_run=true", status=2).stderr


@pytest.mark.parametrize(("kinds", "place"), [(1, "outputs/staged/inputs/corpus"), (20, "corpus")])
def test_any_change_to_a_scripts_folder_of_data_is_a_new_run(user, dry_run, cli, kinds, place):
    for name in ("metadata.json", *(f"a.kind{chr(97 + number)}" for number in range(kinds))):
        corpus = user.write(f"{place}/{name}", "{}").parent
    (corpus / "dangling").symlink_to("nowhere")
    (corpus / "circle").symlink_to(".")
    words = ("action=command", 'command.line=test ! -d "$BATCHYARD_DATA"', f"data.path={place}")
    cli(*words, status=1)
    (run,) = user.root.glob("runs/*")
    cli("resume", run.name, status=1)
    (corpus / "metadata.json").write_text("[]")
    assert "has changed since" in cli("resume", run.name, status=2).stderr
    edited = dry_run(*words)[0]["id"]
    (corpus / "a.kinda").rename(corpus / "b.kinda")
    assert len({run.name, edited, dry_run(*words)[0]["id"]}) == 3


def test_a_sites_packages_are_not_taken_for_the_scripts_own_code(user, dry_run, monkeypatch):
    user.write("train.py", "import sites_own")
    user.write("module/sites_own-1.dist-info/METADATA", "")
    monkeypatch.syspath_prepend(user.write("module/sites_own/__init__.py", "").parents[1])
    first = dry_run(*line("python train.py"))[0]["id"]
    user.write("module/sites_own/__init__.py", "upgraded = True")
    assert dry_run(*line("python train.py"))[0]["id"] == first
