"""The serving client's throughput beside that of OpenAI's SDK on threads, against one `transformers serve`.

    PYTHONPATH=tests .venv/bin/python benchmarks/serving_client.py

Side by side, both send the same prompts at the same time, so other work on the machine cannot favour either. But a
client's own cost then hides behind the other's requests, so they also take short turns, in the order ABBA. It fails if
a ratio side by side, or the whole interval of one in turns, is more than 5% from 1. The model is a small random one.
"""

import asyncio
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from batchyard.evaluation.serving.client import Client
from batchyard.evaluation.serving.prompts import read_prompts
from batchyard.evaluation.serving.protocols import Protocol
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.hpc_tech.ranks import free_port
from batchyard.runs import processes

from support.tiny_model import write_tiny_model

NEW_TOKENS, SECONDS_IN_TURNS, TOLERANCE = 8, 15, 0.05
PROMPTS = read_prompts(ServingSpec()) * 2


class Clients:
    """Our client and OpenAI's, each of which measures output tokens a second. They share no code."""

    def __init__(self, url: str, model: str) -> None:
        self.model, self.client = model, Client(url, Protocol(model, NEW_TOKENS, chat=True), 300)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="-")

    def ours(self, prompts: list[str], concurrency: int) -> float:
        return asyncio.run(self.client.measure(prompts, concurrency)).tokens_per_second

    def theirs(self, prompts: list[str], concurrency: int) -> float:
        def ask(prompt: str) -> int:
            chunks = self.sdk.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=NEW_TOKENS,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
            return sum(chunk.usage.completion_tokens for chunk in chunks if chunk.usage)

        with ThreadPoolExecutor(concurrency) as pool:
            began = time.perf_counter()
            return sum(pool.map(ask, prompts)) / (time.perf_counter() - began)


def side_by_side(clients: Clients, concurrency: int) -> bool:
    with ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(lambda measure: measure(PROMPTS, concurrency), (clients.ours, clients.theirs))
    print(f"| Side by side | {concurrency} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.3f} |")
    return abs(ours / theirs - 1) <= TOLERANCE


def in_turns(clients: Clients, concurrency: int) -> bool:
    ours, theirs, deadline = [], [], time.monotonic() + SECONDS_IN_TURNS
    a, b = (ours, clients.ours), (theirs, clients.theirs)
    while time.monotonic() < deadline:
        for rates, measure in (a, b, b, a):
            rates.append(measure(PROMPTS[: 2 * concurrency], concurrency))
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    resampled = [statistics.median(random.Random(seed).choices(ratios, k=len(ratios))) for seed in range(1000)]
    low, *_, high = statistics.quantiles(resampled, n=40)
    print(
        f"| In turns, medians of {len(ratios)} | {concurrency} | {statistics.median(ours):.1f} "
        f"| {statistics.median(theirs):.1f} | {statistics.median(ratios):.3f} (95%: {low:.3f} to {high:.3f}) |"
    )
    return low <= 1 + TOLERANCE and high >= 1 - TOLERANCE


def main(folder: Path) -> int:
    model, port = write_tiny_model(folder, hidden=384, layers=4, eos_token_id=None), free_port()
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--host=127.0.0.1"]
    # One thread leaves the clients a core.
    env, log = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}, folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen([*command, f"--port={port}"], env=env, stdout=output, stderr=output)
    try:
        clients = Clients(f"http://127.0.0.1:{port}", str(model))
        while not asyncio.run(clients.client.is_healthy()):
            if server.poll() is not None:
                sys.exit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.5)
        clients.theirs(PROMPTS[:2], 2)
        print("| How | Concurrency | batchyard, tokens/s | OpenAI's SDK | Ratio |\n|---|---|---|---|---|")
        agreed = [side_by_side(clients, 1), side_by_side(clients, 2), in_turns(clients, 1), in_turns(clients, 2)]
        return 0 if all(agreed) else 1
    finally:
        processes.send(processes.descendants(), signal.SIGTERM)
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
