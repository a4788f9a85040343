"""Users who converse with one model's engines, for several tenants, and who sometimes fan out."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from kvtier.tools.bench.client import Client
from kvtier.tools.bench.results import Request
from kvtier.tools.bench.soak.rig import MOST_TOKENS, Pair
from kvtier.tools.bench.soak.verdicts import TENANT_FIELD
from kvtier.tools.bench.text import fresh_text

SAMPLES = "branches: samples"
SUBAGENTS = "branches: subagents"
COPIED = "prompts that another tenant had sent"
RETRIED = "retried after an engine's death"
_USERS = 6
_CONVERSATIONS = 25
_MOST_QUESTION, _MOST_TASK, _MOST_ANSWER = 900, 600, 400
_MOST_HISTORY = MOST_TOKENS - 2000  # leaves room for those three


@dataclass
class _Conversation:
    tenant: int
    history: str = ""


class Traffic:
    """Tenant 0 has no salt, and the others have `salts`."""

    def __init__(
        self,
        pair: Pair,
        salts: list[str],
        http: aiohttp.ClientSession,
        progress: Callable[[str], None],
        seed: int,
    ) -> None:
        self.counts = Counter[str]()
        self._pair, self._salts = pair, [None, *salts]
        self._random = random.Random(f"{seed} {pair.shape}")
        self._conversations = [_Conversation(n % len(self._salts)) for n in range(_CONVERSATIONS)]
        self._survivor = Client(http, pair.survivor.url, pair.survivor.model, progress)
        self._victim = Client(http, pair.victim.url, pair.victim.model, progress)
        self._survivor.begin(f"surviving {pair.shape} engine")
        self._victim.begin(f"other {pair.shape} engine")

    @property
    def requests(self) -> list[Request]:
        return self._survivor.requests + self._victim.requests

    async def run(self, seconds: float) -> None:
        async def user() -> None:
            while self._survivor.now() < seconds:
                await asyncio.sleep(self._random.expovariate(2))
                await self._take_turn(self._random.choice(self._conversations))

        await asyncio.gather(*(user() for _ in range(_USERS)))

    async def _take_turn(self, conversation: _Conversation) -> None:
        choose, tenant, history = self._random, conversation.tenant, conversation.history
        is_new = not history or history.count(" ") > _MOST_HISTORY
        if is_new:
            history = fresh_text(choose.randint(200, _MOST_HISTORY // 2))
        prompt = history + fresh_text(choose.randint(1, _MOST_QUESTION))
        match choose.choices(["hang up", "copy", "sample", "delegate", "ask"], [2, 2, 1, 1, 14]):
            case ["hang up"]:
                with suppress(TimeoutError):
                    asking = self._survivor.ask(prompt, 40, fields=self._fields(tenant))
                    await asyncio.wait_for(asking, choose.uniform(0, 0.1))
            case ["copy"] if not is_new:
                # Only where tenants send the same text could one get the other's KV.
                others = [other for other in range(len(self._salts)) if other != tenant]
                await self._ask(choose.choice(others), prompt)
                self.counts[COPIED] += 1
            case ["sample"]:
                samples = choose.randint(2, 8)
                conversation.history = prompt + await self._ask(tenant, prompt, samples)
                self.counts[SAMPLES] += samples
            case ["delegate"]:
                lengths = [choose.randint(1, _MOST_TASK) for _ in range(choose.randint(2, 8))]
                await asyncio.gather(*(self._ask(tenant, prompt + fresh_text(n)) for n in lengths))
                conversation.history = prompt
                self.counts[SUBAGENTS] += len(lengths)
            case _:
                conversation.history = prompt + await self._ask(tenant, prompt)

    async def _ask(self, tenant: int, prompt: str, samples: int = 1) -> str:
        """If its engine is killed, a request goes to the other, as a router would send it."""
        choose, fields = self._random, self._fields(tenant)
        # A few answers are long enough to fill chunks of their own.
        tokens = choose.randint(1, _MOST_ANSWER if choose.random() < 0.03 else 40)
        if self._pair.victim_is_up and choose.random() < 0.5:
            request, answer = await self._victim.ask(prompt, tokens, samples=samples, fields=fields)
            if not request.error or self._pair.victim_is_up:
                return answer
            self._victim.requests.remove(request)
            self.counts[RETRIED] += 1
        _, answer = await self._survivor.ask(prompt, tokens, samples=samples, fields=fields)
        return answer

    def _fields(self, tenant: int) -> dict[str, object]:
        salt = self._salts[tenant]
        return {"cache_salt": salt, "vllm_xargs": {TENANT_FIELD: tenant}, "ignore_eos": True}
