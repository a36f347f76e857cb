"""Start a server, measure it at each concurrency, and stop it."""

import asyncio
import contextlib
import dataclasses
import itertools
import shlex
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any, TypeVar

from batchyard.evaluation.serving import arguments, engines
from batchyard.evaluation.serving.client import Client
from batchyard.evaluation.serving.figures import Reply, Round, figures_of, summary_of
from batchyard.evaluation.serving.prompts import fingerprint, read_prompts
from batchyard.evaluation.serving.protocols import Protocol, TgiGeneration
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.hpc_tech.ranks import free_port
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.runs.programs import Program
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

T = TypeVar("T")
_POLL_SECONDS = 0.5


def serve(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    serving, prompts = ServingSpec.of(spec), _submitted_prompts(spec)
    context.stop_if_asked()
    with contextlib.ExitStack() as running:
        if serving.url:
            url, server = serving.url.rstrip("/").removesuffix("/v1"), None
        else:
            ModelSource(spec).verify()
            arguments.verify(spec)
            port = free_port()
            url, command = f"http://{engines.HOST}:{port}", engines.command(spec, port)
            print(f"Starting {shlex.join(command)}")
            server = running.enter_context(Program("the server", command, engines.environment(spec)))
        client = Client(url, _protocol(spec), to_seconds(serving.request_timeout))
        rounds = _Benchmark(spec, context, client, server, prompts).run()

    for error, count in Counter(error for each in rounds for error in each.errors).most_common(5):
        print(f"{count} requests failed: {error}")
    answered = [reply for each in rounds for reply in each.answered]
    summary = summary_of(rounds)
    if any(reply.reported_tokens is None for reply in answered):
        print("The server does not count its tokens, so each piece of streamed text is counted as one.")
        summary["tokens_counted_by"] = "client"
    return summary


def _submitted_prompts(spec: PlannedSpec) -> list[str]:
    """Return the `serving.requests` prompts of a round, repeating the file's if it has too few.

    Raises `RunError` if the file has changed since the run was submitted.
    """
    prompts = read_prompts(ServingSpec.of(spec))
    if fingerprint(prompts) != spec.fingerprints["prompts"]:
        raise RunError(
            f"{ServingSpec.of(spec).prompts} has changed since this run was submitted. Restore it, or submit anew."
        )
    return list(itertools.islice(itertools.cycle(prompts), ServingSpec.of(spec).requests))


def _protocol(spec: PlannedSpec) -> Protocol:
    serving = ServingSpec.of(spec)
    chat = engines.has_chat_template(spec) is not False if serving.chat is None else serving.chat
    kind = TgiGeneration if serving.engine == "tgi" and not chat else Protocol
    return kind(engines.served_name(spec), serving.max_new_tokens, chat)


@dataclasses.dataclass
class _Benchmark:
    spec: PlannedSpec
    context: Context
    client: Client
    server: Program | None
    prompts: list[str]

    def run(self) -> list[Round]:
        """Warm the server up, measure the rounds that no earlier attempt has finished, and return all rounds.

        Each round is one step of the run, and is saved when it ends. A round that is interrupted is measured again.
        """
        context, serving = self.context, ServingSpec.of(self.spec)
        # Cycle through the concurrencies, so that a drift in the machine's speed affects them all alike.
        schedule, saved = serving.concurrency * serving.repeats, context.run_dir / "rounds.jsonl"
        # A run that is resumed on another number of GPUs is measured anew.
        gpus = self.spec.placement.gpus_per_node
        rows = [row for row in files.read_json_lines(saved) if row["gpus"] == gpus]
        files.write_text(saved, files.as_json_lines(rows))
        rounds = [Round(row["concurrency"], row["seconds"], [Reply(**r) for r in row["replies"]]) for row in rows]
        context.resume_from(len(rounds))
        context.begin("starting the server")
        self._watched(self._until_healthy())
        context.begin("warming up")
        for level in sorted({1, max(schedule)}):
            self._require_answers([self._measure(self.prompts[:level], level)])
        for step, level in enumerate(schedule[len(rounds) :], len(rounds) + 1):
            # Begin a new phase, so that a round far longer than the last is not taken for a hang. Each request has its
            # own timeout.
            context.begin(f"measuring at concurrency {level}")
            rounds.append(self._measure(self.prompts, level))
            figures = figures_of(rounds[-1:])
            context.log(step, **figures)
            files.append_json_lines(saved, [{"gpus": gpus, **dataclasses.asdict(rounds[-1])}])
            context.saved(step)
            context.step_done(step, len(schedule))
            print(f"Concurrency {level}: {figures['output_tokens_per_second']:,.1f} output tokens/s")
        if not any(each.answered for each in rounds):
            # Otherwise a resume would find nothing left to measure.
            saved.unlink()
        self._require_answers(rounds)
        return rounds

    async def _until_healthy(self) -> None:
        timeout = ServingSpec.of(self.spec).start_timeout or ("20m" if self.server else "1m")
        deadline = time.monotonic() + to_seconds(timeout)
        print(f"Waiting for {self.client.url}, for at most {timeout}.")
        while not await self.client.is_healthy():
            if time.monotonic() > deadline:
                fix = "See the log" if self.server else "Check serving.url"
                raise RunError(
                    f"{self.client.url} is not healthy after {timeout}. {fix}, or raise serving.start_timeout."
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _measure(self, prompts: list[str], concurrency: int) -> Round:
        measured = self._watched(self.client.measure(prompts, concurrency))
        if measured.errors:
            # A dying server breaks its connections a moment before it is seen to end.
            self._watched(asyncio.sleep(_POLL_SECONDS))
            if not self._watched(self.client.is_healthy()):
                raise RunError(f"the server at {self.client.url} went down: {measured.errors[0]}")
        return measured

    def _require_answers(self, rounds: list[Round]) -> None:
        if not any(each.answered for each in rounds):
            raise RunError(f"the server answered no request: {rounds[0].errors[0]}")

    def _watched(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine and return its result, but raise as soon as the run is told to stop or the server exits."""

        async def watch() -> T:
            task = asyncio.ensure_future(work)
            while True:
                await asyncio.wait([task], timeout=_POLL_SECONDS)
                self.context.stop_if_asked()
                if self.server and self.server.status() is not None:
                    raise self.server.failure()
                if task.done():
                    return task.result()

        return asyncio.run(watch())
