"""Send prompts to a server, a set number at a time, and time the replies."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp.http import HttpProcessingError

from batchyard.evaluation.serving.figures import Reply, Round
from batchyard.evaluation.serving.protocols import KEY_VARIABLE, Protocol

_HEALTH_SECONDS = 10
_UNFINISHED = ("abort", "error")


class _Failed(Exception):
    """A request has failed, for the reason in the message."""

    pass


@dataclass(frozen=True)
class Client:
    url: str
    protocol: Protocol
    timeout_seconds: float

    def _session(self, seconds: float) -> aiohttp.ClientSession:
        key = os.environ.get(KEY_VARIABLE)
        return aiohttp.ClientSession(
            # Open a connection for each request. Reusing one that the server has just closed would count as a failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=seconds),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def is_healthy(self) -> bool:
        """Return whether the server is up. A 404 counts, since not every server has `/health`."""
        try:
            async with self._session(_HEALTH_SECONDS) as session:
                return (await session.get(f"{self.url}/health", allow_redirects=False)).status < 500
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def measure(self, prompts: Sequence[str], concurrency: int) -> Round:
        """Send all prompts and time the replies.

        Each of `concurrency` users sends the next as soon as it has a reply.
        """
        waiting, replies = iter(prompts), list[Reply]()

        async def user(session: aiohttp.ClientSession) -> None:
            for prompt in waiting:
                replies.append(await self._ask(session, prompt))

        async with self._session(self.timeout_seconds) as session:
            began = time.perf_counter()
            await asyncio.gather(*(user(session) for _ in range(concurrency)))
            return Round(concurrency, time.perf_counter() - began, replies)

    async def _ask(self, session: aiohttp.ClientSession, prompt: str) -> Reply:
        """Send one prompt and time its reply. A failure is returned in `Reply.error`, with the API key removed."""
        url, body, began = self.url + self.protocol.path, self.protocol.request(prompt), time.perf_counter()
        try:
            async with session.post(url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise _Failed(f"HTTP {response.status}: {await response.text(errors='replace')}")
                return await self._read_stream(response, began)
        except TimeoutError:
            reason = f"no whole reply in {self.timeout_seconds:g} s (serving.request_timeout)"
        except (_Failed, aiohttp.ClientError) as error:
            reason = str(error) or type(error).__name__
        except (ValueError, LookupError, TypeError, AttributeError, HttpProcessingError) as error:
            reason = f"the reply is not in the form of {self.protocol.path} ({type(error).__name__}: {error})"
        if key := os.environ.get(KEY_VARIABLE):
            reason = reason.replace(key, f"${KEY_VARIABLE}")
        return Reply(time.perf_counter() - began, error=" ".join(reason.split())[:300])

    async def _read_stream(self, response: aiohttp.ClientResponse, began: float) -> Reply:
        arrivals, tokens, finished = [], None, False
        async for line in response.content:
            now = time.perf_counter()
            field, _, data = line.strip().partition(b":")
            if field != b"data":
                continue
            if data.strip() == b"[DONE]":
                finished = True
                break
            content = json.loads(data)
            if content.get("error"):
                raise _Failed(f"the server says: {content['error']}")
            event = self.protocol.read(content)
            if event.finish_reason in _UNFINISHED:
                raise _Failed(f"the server ended the reply with {event.finish_reason!r}")
            if event.text:
                arrivals.append(now - began)
            tokens = tokens if event.tokens is None else int(event.tokens)
            # `transformers serve` and TGI's own route send no [DONE].
            finished = finished or bool(event.finish_reason)
        if not finished:
            raise _Failed("the stream ended before the reply did")
        return Reply(time.perf_counter() - began, arrivals, tokens)
