import itertools
import json

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from batchyard.hpc_tech.placement import place
from batchyard.launch.compose.composer import Composer
from batchyard.spec import keys
from batchyard.spec.cluster import ClusterSpec, ResourcesSpec
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import _as_tree, dump_spec
from batchyard.spec.yaml_files import SafeLoader

from support.user import REPO

ECHO = ("action=command", "command.line=true")
EXPERIMENT = """
defaults: [{override /action: training}, {override /peft: lora}]
peft: {r: 4}
data: {source: a.en, target: a.no, validation: [v.en, v.no], target_lang: no, max_length: 99}
resources: {time: 12:00:00}
trainer:
  learning_rate: 1e-3
  eval_strategy: no
  run_name: lr${trainer.learning_rate}-r${peft.r}-seed${trainer.seed}
"""


@pytest.fixture
def experiment(user):
    user.write("conf/experiment/mine.yaml", EXPERIMENT)
    return "experiment=mine"


def values(specs, key):
    return [keys.get(spec, key) for spec in specs]


@pytest.mark.slow
def test_every_shipped_option_composes(planned):
    composer = Composer()
    for group, options in composer.groups.items():
        specs = planned("experiment=mt-train", f"{group}=glob(*)")
        if group == "experiment":
            # An experiment may be a sweep, or a pipeline, whose runs have names and experiments of their own.
            pipelines = {name for name in options if composer.base({"experiment": name}).get("pipeline")}
            assert set(values(specs, "experiment")) - {None} == set(options) - pipelines
            assert values(specs, "name").count("test-prefer") == len(pipelines) == 2
        else:
            assert len(specs) == len(options) > 0
    assert len(composer.groups["deepspeed"]) == 7


def test_composition_is_hydras(cli):
    words = {"action": "finetuning", "experiment": "wiki-pretrain", "deepspeed": "zero3_offload", "cluster": "leonardo"}
    with initialize_config_dir(str(REPO / "conf"), version_base=None):
        by_hydra = OmegaConf.to_container(compose("config", [f"{group}={name}" for group, name in words.items()]))
    assert Composer().compose(words) == by_hydra | {"experiment": "wiki-pretrain"}


def test_yaml_keeps_times_and_language_codes(planned, experiment):
    (spec,) = planned(experiment)
    assert (spec["data"]["target_lang"], spec["trainer"]["eval_strategy"]) == ("no", "no")
    assert (spec["placement"]["minutes"], spec["trainer"]["learning_rate"]) == (720, 1e-3)


def test_a_number_in_yaml_stays_as_written_where_text_is_meant(planned, user):
    user.write("conf/cluster/site.yaml", "{account: 1_0, env: {V: 1.10}, sbatch: {nice: 1e1}}")
    user.write("conf/experiment/a.yaml", "{env: {A: 1.10}, params: {x: 1.10}, sweep: {grid: {env.B: [1.1, 1.10]}}}")
    user.write("rows.yaml", "[{model.revision: 12e45}]")
    first, spec = planned(*ECHO, "experiment=a", "cluster=site", "sweep.rows=rows.yaml")
    assert (first["env"]["B"], spec["env"], spec["params"]) == ("1.1", {"A": "1.10", "B": "1.10"}, {"x": 1.1})
    assert [spec["cluster"][name] for name in ("account", "env", "sbatch")] == ["1_0", {"V": "1.10"}, {"nice": "1e1"}]
    assert spec["model"]["revision"] == "12e45"


def test_command_line_wins_and_a_changed_group_drops_the_experiments_keys(planned, experiment):
    assert values(planned(experiment, "peft=lora,qlora"), "peft.r") == [4, 16]
    assert values(planned(experiment, "peft=qlora", "peft.r=2"), "peft.r") == [2]
    assert values(planned("action=finetuning", "experiment=mt-train"), "peft.method") == ["lora"]
    assert values(planned("action=finetuning", "experiment=mt-train", "peft=none"), "peft.method") == ["none"]


def test_a_new_input_clears_the_other_files_and_nothing_else(planned, experiment, user):
    (data,) = values(planned(experiment, "data.path=b.tsv"), "data")
    assert (data["path"], data["source"], data["target"]) == (str(user.cwd / "b.tsv"), None, None)
    assert (data["validation"], data["max_length"], data["target_lang"]) == (0.05, 99, "no")
    assert values(planned("experiment=mt-train", "data.source=a", "data.target=b"), "data.path") == [None]


@pytest.mark.parametrize(
    "text", ["č ž.txt", "a=b", "$(x)", "1234e567", "no", "007", "${HOME}", "a\\b", "it's", "[x]", "{a}", "50%"]
)
def test_text_is_taken_as_typed(planned, experiment, user, text):
    (spec,) = planned(
        experiment, f"command.line={text}", f"env.X={text}", f"data.path={text}", f"cluster.account={text}"
    )
    assert spec["command"]["line"] == spec["env"]["X"] == spec["cluster"]["account"] == text
    assert spec["data"]["path"] == str(user.cwd / text)


def test_commas_sweep_except_in_a_shell_line_a_file_that_exists_or_quotes(planned, user):
    user.write("a,b.tsv", "")
    assert values(planned("action=command", "command.line=cut -d, -f1"), "command.line") == ["cut -d, -f1"]
    assert values(planned("action=command", "command.line='a b','c'"), "command.line") == ["a b", "c"]
    assert values(planned(*ECHO, "data.path=a,b.tsv"), "data.path") == ["a,b.tsv"]
    assert values(planned(*ECHO, "env.X=č,ž", "env.Y='1,2'"), "env") == [{"X": "č", "Y": "1,2"}, {"X": "ž", "Y": "1,2"}]


def test_hydras_sweep_grammar(planned):
    assert values(planned(*ECHO, "-m", "trainer.seed=range(1,6,2)"), "trainer.seed") == [1, 3, 5]
    assert values(planned(*ECHO, "+params.x=sort(choice(3,1,2))"), "params.x") == [1, 2, 3]
    assert values(planned(*ECHO, "metrics=[bleu],[ter,chrf++]"), "metrics") == [["bleu"], ["ter", "chrf++"]]
    assert values(
        planned(*ECHO, "deepspeed=glob(zero*,exclude=*offload)"), "deepspeed.config.zero_optimization.stage"
    ) == [0, 1, 2, 3]
    assert values(planned("experiment=mt-train", "~trainer.global_batch_size"), "trainer.global_batch_size") == [32]


def test_each_experiment_keeps_its_grid(planned, user):
    user.write("conf/experiment/a.yaml", "sweep: {grid: {trainer.seed: [1, 2], peft: 'none,lora'}}")
    user.write("conf/experiment/b.yaml", "hydra: {sweeper: {params: {trainer.seed: 'range(3)'}}}")
    assert values(planned(*ECHO, "experiment=a,b"), "trainer.seed") == [1, 1, 2, 2, 0, 1, 2]
    assert values(planned(*ECHO, "experiment=a", "trainer.seed=9"), "peft.method") == ["none", "lora"]


@pytest.mark.parametrize(
    "table",
    [
        "trainer.seed,peft\n1,lora\n2,\n",
        "\ufeff trainer.seed ;peft;\r\n\r\n1; lora;\r\n;;\r\n2;;\r\n",
        "trainer.seed\tpeft\n1\tlora\n2\n",
        'sep=;\n"trainer.seed";"peft"\n1;lora\n2;\n',
        "Seeds, and data, for June\n\ntrainer.seed;peft\n1;lora\ntrainer.seed;peft\n2;\n",
    ],
)
def test_rows_from_a_table(planned, user, table):
    user.write("rows.csv", table)
    specs = planned(*ECHO, "sweep.rows=rows.csv")
    assert (values(specs, "trainer.seed"), values(specs, "peft.method")) == ([1, 2], ["lora", "none"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("My seeds\ntrainer.sed\n1\n", "Did you mean trainer.seed?"),
        ("1,2\n3,4\n", "has no header of keys"),
        ("env.A,env.B\n1,2\nenv.B,env.A\n3,4\n", "line 3 is another header"),
    ],
)
def test_a_bad_table_of_rows_is_refused_for_its_cause(cli, user, table, message):
    user.write("rows.csv", table)
    assert message in cli(*ECHO, "sweep.rows=rows.csv", "dry_run=true", status=2).stderr


def test_rows_in_an_experiment_are_crossed_with_the_command_line(planned, user):
    user.write("conf/experiment/a.yaml", "sweep: {rows: [{trainer.seed: 1, env: {X: a}}, {trainer.seed: 2}]}")
    specs = planned(*ECHO, "experiment=a", "peft=none,lora")
    assert values(specs, "trainer.seed") == [1, 1, 2, 2]
    assert values(specs, "env.X") == ["a", "a", None, None]


def test_users_groups_win_but_never_their_config_yaml(planned, user, monkeypatch):
    user.write("conf/config.yaml", "not: ours")
    user.write(".config/batchyard/peft/lora.yaml", "{method: lora, r: 1}")
    assert values(planned(*ECHO, "peft=lora"), "peft.r") == [1]
    monkeypatch.setenv("BATCHYARD_CONF", str(user.write("team/peft/lora.yaml", "{method: lora, r: 2}").parents[1]))
    assert values(planned(*ECHO, "peft=lora"), "peft.r") == [2]
    user.write("conf/peft/lora.yaml", "{method: lora, r: 3}")
    assert values(planned(*ECHO, "peft=lora"), "peft.r") == [3]


def test_a_file_of_the_same_name_can_extend_the_shipped_one(planned, user):
    user.write("conf/cluster/leonardo.yaml", "{defaults: [leonardo], account: mine}")
    user.write("conf/experiment/mt-train.yaml", "{defaults: [mt-train], trainer: {seed: 3}}")
    user.write("conf/experiment/sub/x.yaml", "{defaults: [/experiment/mt-train@_here_], trainer: {max_steps: 7}}")
    (spec,) = planned("experiment=sub/x", "cluster=leonardo")
    assert (spec["cluster"]["account"], spec["placement"]["gpus_per_node"]) == ("mine", 4)
    assert [spec["trainer"][name] for name in ("global_batch_size", "seed", "max_steps")] == [16, 3, 7]


def test_the_command_line_wins_over_a_grid(planned, user):
    user.write("conf/experiment/a.yaml", "sweep: {grid: {model.name: [a/b, c/d], data.path: [x.tsv, y.tsv]}}")
    assert len(planned(*ECHO, "experiment=a", "model=smollm2-135m")) == 4
    (spec,) = planned(*ECHO, "experiment=a", "model=smollm2-135m-instruct", "data.source=s", "data.target=t")
    assert (spec["model"]["name"], spec["data"]["path"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", None)


def test_values_that_hydra_alone_would_misread(planned, monkeypatch):
    monkeypatch.setenv("PLACE", "/runs")
    words = ["cluster.sbatch.exclude=n[1-3,5]", "params.id=1234e567", "cluster.setup=['a, b', export Č=1]"]
    (spec,) = planned(*ECHO, *words, "root=${oc.env:PLACE,/tmp}/x", "trainer.run_name=s${trainer.seed}")
    assert (spec["cluster"]["sbatch"], spec["params"]) == ({"exclude": "n[1-3,5]"}, {"id": "1234e567"})
    assert spec["cluster"]["setup"] == ["a, b", "export Č=1"]
    assert (spec["root"], spec["trainer"]["run_name"]) == ("/runs/x", "s42")


AXES = {
    "peft": ["none", "lora", "qlora"],
    "deepspeed": ["none", "zero2", "zero3_offload"],
    "cluster": ["slurm", "leonardo", "lumi"],
    "peft.r": ["2", "8"],
    "trainer.learning_rate": ["1e-4", "0.003"],
    "trainer.seed": ["0", "7"],
    "resources.nodes": ["1", "5", "70"],
    "env.NOTE": ["${HOME}", "1.10"],
    "data.path": ["č.tsv", "$(b).tsv"],
    "params.x": ["${trainer.seed}", "${peft.r}"],
}


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(st.data())
def test_each_point_of_a_sweep_equals_the_point_alone(cli, experiment, data):
    def specs(words):
        return json.loads(cli(experiment, "peft.lora_alpha=8", "peft.r=4", *words, "--cfg", "job", "--json").stdout)

    chosen = data.draw(st.lists(st.sampled_from(sorted(AXES)), min_size=1, max_size=3, unique=True))
    axes = {key: data.draw(st.lists(st.sampled_from(AXES[key]), min_size=1, max_size=2, unique=True)) for key in chosen}
    swept = specs([f"{key}={','.join(options)}" for key, options in axes.items()])
    alone = [
        specs([f"{key}={value}" for key, value in zip(axes, point, strict=True)])[0]
        for point in itertools.product(*axes.values())
    ]
    assert sorted(swept, key=json.dumps) == sorted(alone, key=json.dumps)
    for spec in swept:
        trainer = spec["trainer"]
        assert trainer["run_name"] == f"lr{trainer['learning_rate']}-r{spec['peft']['r']}-seed{trainer['seed']}"


def test_an_evaluation_keeps_what_it_does_not_change_of_the_trained_prompt(user, planned):
    (trained,) = planned("experiment=mt-train", "prompt.language=hr", "data.both_directions=true")
    user.write("outputs/runs/mt-0123456789/spec.yaml", json.dumps(trained))
    words = ("experiment=mt-eval", "model.name=mt-0123456789", "data.path=sample:en-hr-test")
    (spec,) = planned(*words, "prompt.shots=2")
    assert spec["prompt"] | {"shots": 0, "shot_pairs": None} == trained["prompt"]
    assert (len(spec["prompt"]["shot_pairs"]), spec["data"]["both_directions"]) == (2, True)
    assert planned(*words, "prompt.language=en")[0]["prompt"]["templates"] != trained["prompt"]["templates"]


def test_a_runs_held_out_pairs_alone_are_given_to_the_model_that_it_started_from(user, planned):
    (trained,) = planned("experiment=mt-train", "model=qwen3-8b", "data.source_lang=hr", "data.target_lang=en")
    user.write("outputs/runs/mt-0123456789/spec.yaml", json.dumps(trained))
    baseline = ("experiment=mt-eval", "data.path=run:mt-0123")
    (spec,) = planned(*baseline)
    assert (spec["model"], spec["prompt"], spec["data"]["source_lang"]) == (trained["model"], trained["prompt"], "hr")
    (other,) = planned(*baseline, "model=smollm2-135m")
    assert (other["model"]["name"], other["prompt"]) == ("HuggingFaceTB/SmolLM2-135M", trained["prompt"])


def test_so_is_its_held_out_text(user, planned):
    (text,), (pairs,) = (planned(f"experiment={name}", "model=qwen3-8b") for name in ("wiki-pretrain", "mt-train"))
    user.write("outputs/runs/text-0123456789/spec.yaml", json.dumps(text))
    user.write("outputs/runs/mt-0123456789/spec.yaml", json.dumps(pairs))
    user.write("outputs/runs/mt-0123456789/model/config.json", "{}")
    assert planned("experiment=text-eval", "data.path=run:text-0123")[0]["model"] == text["model"]
    assert (
        planned("experiment=text-eval", "model.name=mt-0123")[0]["data"] == planned("experiment=text-eval")[0]["data"]
    )


@given(
    st.dictionaries(
        st.text() | st.text("ab:\n "),
        st.recursive(
            st.text() | st.text("a:'\n ") | st.integers(),
            lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        ),
        max_size=4,
    )
)
def test_a_stored_spec_reads_back_whatever_its_params_hold(params):
    spec = PlannedSpec(
        action={"name": "a", "run": "a:a"}, root="/r", params=params, placement=place(ResourcesSpec(), ClusterSpec())
    )
    assert yaml.load(dump_spec(spec), SafeLoader) == spec.model_dump(mode="json") == _as_tree(dump_spec(spec))
