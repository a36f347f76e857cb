import asyncio
import shutil
import signal
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest
from jsonschema import Draft4Validator

from batchyard.evaluation.serving import engines
from batchyard.evaluation.serving.client import Client
from batchyard.evaluation.serving.figures import Reply, Round, summary_of
from batchyard.evaluation.serving.prompts import read_prompts
from batchyard.evaluation.serving.protocols import Protocol
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.spec.spec import PlannedSpec

from support import fake_server
from support.user import SHARED_DATA, all_logs, attempts, processes_of, read_json, read_rows, result, wait_until

SMALL = ("action=serving", "serving.concurrency=[1,2]", "serving.requests=2", "serving.repeats=2")
STAND_IN = f"serving.program=[{sys.executable},{fake_server.__file__}]"


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), fake_server.Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def measure(url, *prompts, seconds=30):
    return asyncio.run(Client(url, Protocol("m", 8, chat=True), seconds).measure(prompts, len(prompts)))


def test_first_token_is_the_first_with_text(url):
    (reply,) = measure(url, "Hello").replies
    assert (len(reply.arrivals), reply.tokens) == (3, 4)
    assert reply.arrivals[0] >= fake_server.PAUSE_BEFORE_TEXT


@pytest.mark.parametrize(
    ("prompt", "said"),
    [("refuse", "HTTP 429"), ("cut", "ended before"), ("break", "overloaded"), ("garble", "not in the form")],
)
def test_failed_request_is_no_speed(url, monkeypatch, prompt, said):
    monkeypatch.setenv("SERVING_API_KEY", "a-key-for-tests")
    measured = measure(url, "Hello", prompt)
    (error,) = measured.errors
    assert said in error and "a-key-for-tests" not in error
    assert measured.tokens_per_second == 4 / measured.seconds


def test_slow_reply_times_out(url):
    assert "serving.request_timeout" in measure(url, "stall", seconds=0.01).errors[0]


def test_figures():
    quick, slow, failed = Reply(0.4, [0.1, 0.2, 0.4], 4), Reply(1, [0.3, 0.9], 4), Reply(0.001, error="HTTP 500")
    summary = summary_of([Round(1, 4, [slow, failed]), Round(2, 1, [quick, slow]), Round(2, 1, [quick, failed])])
    expected = {
        "concurrency": 2,
        "output_tokens_per_second": 6,
        "output_tokens_per_second_std": 8**0.5,
        "requests": 4,
        "failed_requests": 1,
        "failed_requests_in_all": 2,
        "ttft_ms_p50": 100,
        "ttft_ms_p90": 260,
        "itl_ms_p50": 200,
        "tpot_ms_p50": 100,
        "latency_ms_p50": 400,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert [(part["name"], part["output_tokens"]) for part in summary["sets"]] == [
        ("concurrency 1", 4),
        ("concurrency 2", 12),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffPrvi\r\n\r\nčetvrti\u2028red\r\n"),
        ("p.json", '["Prvi", {"prompt": "četvrti\u2028red"}]'),
        ("p.json", '{"prompts": ["Prvi", "četvrti\u2028red"]}'),
        ("p.jsonl", '{"prompt": "Prvi"}\n"četvrti\u2028red"\n'),
    ],
)
def test_prompt_files(user, name, text):
    assert read_prompts(ServingSpec(prompts=str(user.write(name, text)))) == ["Prvi", "četvrti\u2028red"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("serving.prompts=~nobody-here/p.txt", "cannot be read"),
        ("serving.prompts=bad.json", "entry 2 holds no prompt"),
        ("serving.concurrency=32", "too few to have 32"),
        ("serving.max_length=128", "leaves no tokens"),
        ("model.quantization=4bit", "not passed on to a server"),
        ("serving.chat=true", "no chat template"),
        ("serving.url=127.0.0.1:8000", "is not an address"),
        ("serving.url=http://me:word@127.0.0.1", "export SERVING_API_KEY"),
        ("serving.program=[no-such-engine]", "not on the PATH"),
        ("serving.arguments=[--port,80]", "chooses the server's address"),
        ("serving.arguments=[--api-key,word]", "would be written to spec.yaml"),
        ("resources.ranks_per_node=2", "one process"),
    ],
)
def test_mistakes(cli, user, tiny_model, words, said):
    user.write("bad.json", '["Hello", {"text": "Hello"}]')
    assert said in cli("action=serving", f"model.name={tiny_model}", *words.split(), status=2).stderr
    assert not user.root.exists()


def test_published_comparison(planned):
    specs = planned("experiment=serve-llama3-8b", "cluster=amd-hpcfund")
    assert [spec["serving"]["engine"] for spec in specs] == ["vllm", "tgi"]
    assert {(spec["placement"]["gpus_per_node"], spec["serving"]["max_length"]) for spec in specs} == {(1, 4096)}
    vllm, tgi = map(PlannedSpec.model_validate, specs)
    assert " ".join(engines.command(vllm, 8000)) == (
        "vllm serve meta-llama/Meta-Llama-3-8B-Instruct --no-enable-prefix-caching --port 8000 --dtype float16 "
        "--host 127.0.0.1 --tensor-parallel-size 1 --max-model-len 4096"
    )
    assert engines.environment(tgi)["PREFIX_CACHING"] == "0" and int(engines.environment(tgi)["PROMETHEUS_PORT"]) > 0


def test_a_server_gets_no_key_but_the_clients_and_sends_no_statistics(planned, monkeypatch):
    spec = PlannedSpec.model_validate(planned("experiment=serve-llama3-8b", "cluster=amd-hpcfund")[0])
    for name in ("VLLM_API_KEY", "API_KEY"):
        monkeypatch.setenv(name, "of-another-service")
    assert "of-another-service" not in engines.environment(spec).values()
    monkeypatch.setenv("SERVING_API_KEY", "mine")
    given = engines.environment(spec)
    assert [given[name] for name in ("VLLM_API_KEY", "API_KEY", "VLLM_NO_USAGE_STATS")] == ["mine", "mine", "1"]


def test_tgi_is_told_where_the_cache_is(planned, monkeypatch, tmp_path):
    words = ("action=serving", "serving.engine=tgi", "serving.program=[singularity,exec,tgi.sif,launcher]")
    spec = PlannedSpec.model_validate(planned(*words)[0])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HUGGINGFACE_HUB_CACHE", "/data")
    monkeypatch.setenv("SINGULARITY_BIND", "/mine")
    given = engines.environment(spec)
    assert given["HUGGINGFACE_HUB_CACHE"] == given["SINGULARITYENV_HUGGINGFACE_HUB_CACHE"] == str(tmp_path)
    assert given["SINGULARITY_BIND"] == given["APPTAINER_BIND"] == f"/mine,{tmp_path}"


def test_a_job_from_a_login_node_is_offline_unless_its_nodes_are_not(member, cluster, tiny_model):
    del member.env["HF_HUB_OFFLINE"]
    with cluster.closed():
        member.run(*SMALL, STAND_IN, f"model.name={tiny_model}", "cluster=slurm", "cluster.internet=false", "env.N=1")
        (first,) = member.root.glob("sweeps/*/*/manifest.json")
        member.run(*SMALL, STAND_IN, f"model.name={tiny_model}", "cluster=slurm", "cluster.internet=true", "env.N=2")
        (second,) = set(member.root.glob("sweeps/*/*/manifest.json")) - {first}
        cluster.empty()
    assert [read_json(path)["env"].get("HF_HUB_OFFLINE") for path in (first, second)] == ["1", None]


def tgi_schema(api, schema):
    """As JSON Schema, in which `nullable` is spelt otherwise. No key that TGI lacks may be sent."""

    def convert(node):
        if isinstance(node, list):
            return list(map(convert, node))
        if not isinstance(node, dict):
            return node
        plain = {name: convert(value) for name, value in node.items()}
        return {"anyOf": [{"type": "null"}, plain]} if node.get("nullable") is True else plain

    components = convert(api["components"])
    for name in ("ChatRequest", "StreamOptions", "GenerateRequest", "GenerateParameters"):
        components["schemas"][name]["additionalProperties"] = False
    return Draft4Validator(schema | {"components": components})


@pytest.mark.slow
def test_tgi_is_spoken_to_by_its_api(user, tiny_model):
    if not (api := read_json(SHARED_DATA.parent / "formats/tgi_openapi.json")):
        pytest.skip("TGI's API is absent")
    chatting = shutil.copytree(tiny_model, user.cwd / "chatting")
    (chatting / "chat_template.jinja").write_text("{{ messages }}")
    words = ("serving.engine=tgi", "serving.max_length=512", "model.precision=fp16")
    user.run(*SMALL, STAND_IN, *words, f"model.name={chatting}", "serving.chat=null,false")
    assert [result(run)["output_tokens"] for run in user.root.glob("runs/*")] == [16, 16]
    given = " ".join(read_json(user.cwd / "arguments.json"))
    for option in (f"--model-id {chatting}", "--hostname 127.0.0.1", "--dtype float16", "--max-total-tokens 512"):
        assert option in given

    exchanges = read_rows(user.cwd / "exchanges.jsonl")
    assert {exchange["path"] for exchange in exchanges} == {"/v1/chat/completions", "/generate_stream"}
    for exchange in {exchange["path"]: exchange for exchange in exchanges}.values():
        route = api["paths"][exchange["path"]]["post"]
        requests = tgi_schema(api, route["requestBody"]["content"]["application/json"]["schema"])
        requests.validate(exchange["request"])
        assert not requests.is_valid(exchange["request"] | {"ignore_eos": True})
        replies = tgi_schema(api, route["responses"]["200"]["content"]["text/event-stream"]["schema"])
        for event in (event for event in exchange["events"] if event != "[DONE]"):
            replies.validate(event)


@pytest.mark.slow
def test_given_address(user, url):
    prompts = user.write("prompts.txt", "uncounted\nrefuse\n")
    words = (*SMALL, f"serving.url={url}/v1/", "model.name=theirs", f"serving.prompts={prompts}")
    metrics = result(user.submit(*words))
    assert (metrics["failed_requests_in_all"], metrics["output_tokens"], metrics["tokens_counted_by"]) == (
        4,
        6,
        "client",
    )
    assert {row["request"]["model"] for row in read_rows(user.cwd / "exchanges.jsonl")} == {"theirs"}
    prompts.write_text("refuse\n")
    (row,) = user.json(*words, status=1)
    assert "answered no request: HTTP 429" in row["reason"]


@pytest.mark.slow
def test_server_that_dies_fails_the_run(user, tiny_model):
    user.write("prompts.txt", "Hello\nHello\ndie\n")
    words = ("serving.engine=tgi", "serving.requests=3", "serving.prompts=prompts.txt", f"model.name={tiny_model}")
    run = user.submit(*SMALL, STAND_IN, *words, status=1)
    assert "the server exited with status 3 after RuntimeError: the engine fell over" in user.status(run)["reason"]
    assert not (run / "result.json").exists() and not processes_of(run)


@pytest.mark.slow
def test_stop_ends_the_server_and_keeps_the_rounds(user, tiny_model):
    user.write("prompts.txt", "Hello\nHello\nwait\n")
    hold = user.write("hold", "")
    words = ("serving.engine=tgi", "serving.requests=3", "serving.prompts=prompts.txt", f"model.name={tiny_model}")
    process = user.start(*SMALL, STAND_IN, *words)
    (saved,) = wait_until(lambda: [path for path in user.root.glob("runs/*/rounds.jsonl") if path.read_text()])
    run, first = saved.parent, saved.read_text()
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert user.status(run)["state"] == "interrupted" and not processes_of(run)

    hold.unlink()
    user.run("resume", run.name)
    assert saved.read_text().startswith(first) and len(attempts(run)) == 2
    assert [(row["step"], row["concurrency"]) for row in read_rows(run / "metrics.jsonl")] == list(
        enumerate([1, 2, 1, 2], 1)
    )


def measure_real_server(user, model, *words):
    run = user.submit(*SMALL, "serving.max_new_tokens=8", f"model.name={model}", "resources.gpus_per_node=0", *words)
    assert user.wait(run)["state"] == "completed", all_logs(run)
    for part in result(run)["sets"]:
        assert (part["requests"], part["failed_requests"], part["output_tokens"]) == (4, 0, 32)
        assert 0 < part["ttft_ms_p50"] <= part["latency_ms_p50"]
    assert not processes_of(run)
    assert user.json("report", run.name)[0]["output_tokens_per_second"] == result(run)["output_tokens_per_second"]
    return all_logs(run)


@pytest.mark.slowest
def test_transformers_serve(user, tiny_model):
    assert "POST /v1/completions" in measure_real_server(user, tiny_model)


@pytest.mark.slowest
def test_transformers_serve_in_a_job(member, tiny_model):
    chatting = shutil.copytree(tiny_model, member.cwd / "chatting")
    (chatting / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    assert "POST /v1/chat/completions" in measure_real_server(member, chatting, "cluster=slurm")
