import json
import multiprocessing
import os
import shutil
import signal
import threading

import numpy as np
import pytest

from batchyard.data_tools import token_cache, token_files, tokenizing
from batchyard.data_tools.token_cache import TokenCache
from batchyard.models.source import ModelSource
from batchyard.runs.context import Context
from batchyard.spec.errors import Interrupted
from batchyard.spec.spec import PlannedSpec

from support.user import all_logs, result, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def cache_of(planned, tiny_model):
    def make(*words, model=tiny_model):
        spec = PlannedSpec.model_validate(planned("experiment=mt-train", f"model.name={model}", *words)[0])
        return TokenCache(spec, ModelSource(spec).load_tokenizer())

    return make


def test_the_key_follows_the_content_and_the_version_alone(cache_of, user, tiny_model, tmp_path, monkeypatch):
    text = "en\thr\n" + "".join(f"e{n}\th{n}\n" for n in range(20))
    for name, content in {"a.tsv": text, "moved.tsv": text, "other.tsv": text + "x\ty\n"}.items():
        user.write(name, content)
    copy, changed = (shutil.copytree(tiny_model, tmp_path / name) for name in ("copy", "changed"))
    tokenizer = json.loads((changed / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (changed / "tokenizer.json").write_text(json.dumps(tokenizer))

    same = [
        cache_of("data.path=a.tsv", "action=prepare"),
        cache_of("data.path=moved.tsv", "trainer.seed=1", model=copy),
    ]
    assert same[0].dir == same[1].dir
    others = [cache_of("data.path=other.tsv"), cache_of("data.path=a.tsv", model=changed)]
    changes = ("data.max_length=99", "prompt.language=hr", "prompt.shots=1", "data.validation=0.5")
    others += [cache_of("data.path=a.tsv", word) for word in changes]
    monkeypatch.setattr(token_files, "VERSION", token_files.VERSION + 1)
    others.append(cache_of("data.path=a.tsv"))
    assert len({cache.dir for cache in (same[0], *others)}) == 8


def test_jobs_wait_for_a_living_writer_and_take_over_from_a_dead_one(cache_of, monkeypatch):
    caches, writers, write = [cache_of() for _ in range(3)], [], TokenCache._write
    monkeypatch.setattr(TokenCache, "_write", lambda *given: writers.append(given) or write(*given))
    earlier = caches[0].dir.with_name(caches[0].dir.name + "-unfinished-0")
    earlier.mkdir(parents=True)
    waiting = set()
    monkeypatch.setattr("builtins.print", lambda text, **_: "waiting" in text and waiting.add(threading.get_ident()))
    monkeypatch.setattr(token_cache, "_DEAD_AFTER_SECONDS", 3600)
    threads = [threading.Thread(target=cache.fill) for cache in caches]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(waiting) == 3)
    assert not writers
    os.utime(earlier, (0, 0))
    for thread in threads:
        thread.join()
    assert len(writers) == 1
    assert set(earlier.parent.iterdir()) == {earlier, caches[0].dir}


@pytest.mark.parametrize("data", ["data.task=translation", "data=sample-hr-text"])
@pytest.mark.parametrize("purged", [False, True])
def test_stopped_tokenizing_goes_on_and_writes_the_same_files(cache_of, monkeypatch, data, purged):
    def content():
        return {path.name: path.read_bytes() for path in cache.dir.iterdir()}

    cache = cache_of(data, "data.max_length=75", "data.validation=0.3")
    manifest, whole = cache.fill(), content()
    assert manifest["held_out"] and (manifest["dropped"] or "text" in data)
    shutil.rmtree(cache.dir)
    encode_chunk, chunks = tokenizing.Encoder.encode_chunk, []

    def stopping_twice(encoder, chunk):
        chunks.append(chunk)
        yield from encode_chunk(encoder, chunk)
        if len(chunks) in (3, 6):
            raise Interrupted

    monkeypatch.setattr(tokenizing, "_CHUNK_EXAMPLES", 3)
    monkeypatch.setattr(tokenizing.Encoder, "encode_chunk", stopping_twice)
    for _ in range(2):
        with pytest.raises(Interrupted):
            cache.fill()
    if purged:
        next(cache.dir.parent.glob("*/train.tokens")).unlink()
    cache.fill()
    assert (content(), list(cache.dir.parent.iterdir())) == (whole, [cache.dir])
    assert (chunks[3], chunks[6]) == (chunks[2], chunks[0 if purged else 5])


@pytest.mark.parametrize("data", ["data.task=translation", "data=sample-hr-text"])
def test_killed_tokenizing_goes_on_and_writes_the_same_files(cache_of, monkeypatch, capsys, data):
    def content():
        return {path.name: path.read_bytes() for path in cache.dir.iterdir()}

    def killing(encoder, chunk):
        chunks.append(chunk)
        yield from encode_chunk(encoder, chunk)
        if len(chunks) == 3:
            # With tokens on the disk that the bookmark does not know of.
            with max(cache.dir.parent.glob("*/train.tokens")).open("ab") as file:
                file.write(b"torn!")
            os.kill(os.getpid(), signal.SIGKILL)

    cache, encode_chunk, chunks = cache_of(data, "data.max_length=75"), tokenizing.Encoder.encode_chunk, []
    cache.fill()
    whole = content()
    shutil.rmtree(cache.dir)
    monkeypatch.setattr(tokenizing, "_CHUNK_EXAMPLES", 3)
    monkeypatch.setattr(token_files, "_BOOKMARK_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing.Encoder, "encode_chunk", killing)
        for _ in range(2):
            (process := multiprocessing.get_context("fork").Process(target=cache.fill)).start()
            process.join()
            assert process.exitcode == -signal.SIGKILL
            (dead,) = cache.dir.parent.iterdir()
            os.utime(dead, (0, 0))
    cache.fill()
    assert "Going on after 12 examples" in capsys.readouterr().out
    assert (content(), list(cache.dir.parent.iterdir())) == (whole, [cache.dir])


def test_a_writer_that_was_taken_for_dead_uses_the_others_tokens(cache_of, monkeypatch):
    cache, others = cache_of(), []
    monkeypatch.setattr(tokenizing, "_CHUNK_EXAMPLES", 40)
    monkeypatch.setattr(token_files, "_BOOKMARK_SECONDS", 0)
    monkeypatch.setattr(token_cache, "_DEAD_AFTER_SECONDS", -3600)
    manifest = cache.fill(lambda examples: others.append(cache.fill()))
    assert (others, list(cache.dir.parent.iterdir())) == ([manifest], [cache.dir])


def test_prepare_stops_when_warned_and_the_same_command_goes_on(cli, user, tiny_model, monkeypatch):
    words = ("experiment=mt-train", "action=prepare", f"model.name={tiny_model}", "data.validation=0")
    monkeypatch.setattr(tokenizing, "_CHUNK_EXAMPLES", 40)
    with monkeypatch.context() as patch:
        patch.setattr(Context, "should_stop", lambda context: True)
        cli(*words, status=1)
    assert "Going on after 40 examples" in cli(*words).stdout
    (run,) = user.root.glob("runs/*")
    assert result(run)["examples"] == 150


def test_a_purged_file_is_written_again(cache_of):
    cache = cache_of()
    manifest, last = cache.fill(), list(cache.examples()[0])[-1].ids.tolist()
    stored = cache.examples()[0]
    assert stored.lengths(np.array([1, 0])).tolist() == [len(stored[1].ids), len(stored[0].ids)]
    (cache.dir / "train.tokens").unlink()
    assert cache.fill() == manifest
    assert list(cache.examples()[0])[-1].ids.tolist() == last


@pytest.mark.slowest
def test_one_cpu_job_tokenizes_ahead_of_a_sweep(member, cluster, tiny_model):
    words = ("experiment=mt-train", f"model.name={tiny_model}", "trainer.max_steps=1", "trainer.seed=1,2")
    rows = member.json(*words, "cluster=slurm", "resources.gpus_per_node=1", "prepare.ahead=true", "wait=true")
    prepared, *trained = (member.root / "runs" / row["id"] for row in rows)
    assert "--gres" not in (prepared / "attempts/1/job.sh").read_text()
    assert "--gres" in (trained[0] / "attempts/1/job.sh").read_text()
    assert len(trained) == 2 and len(list(member.root.glob("cache/tokens-*"))) == 1
    for run in trained:
        assert (run / "attempts/1/started.json").stat().st_mtime > (prepared / "result.json").stat().st_mtime
        assert "Using the tokens in" in all_logs(run)
        assert result(run)["examples"] == result(prepared)["examples"]
