"""The load generator's client: streamed completions, each recorded whether or not it succeeds."""

import time
from collections.abc import Callable, Mapping
from statistics import fmean

import aiohttp
import msgspec
from msgspec import Struct

from kvtier.tools.bench.results import Request

Prompt = str | list[int]


class _Choice(Struct):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


class _Model(Struct):
    id: str = ""
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


def connect(timeout: float, headers: Mapping[str, str] | None = None) -> aiohttp.ClientSession:
    """A connection each: no request queues here, or meets one that the server is closing."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout),
        headers=headers,
    )


class Client:
    """Asks one OpenAI-compatible server, and tells `progress` how the run stands.

    `fields` go into every request.
    """

    def __init__(
        self,
        http: aiohttp.ClientSession,
        url: str,
        model: str,
        progress: Callable[[str], None],
        fields: Mapping[str, object] | None = None,
    ) -> None:
        self._http, self._model, self._progress = http, model, progress
        self._fields = fields or {}
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.begin("")

    def begin(self, case: str) -> None:
        """Start a run: a new record, and a clock at zero."""
        self.case = case
        self.requests: list[Request] = []
        self._start, self._open, self._failed = time.perf_counter(), 0, 0

    def now(self) -> float:
        return time.perf_counter() - self._start

    async def longest_request(self) -> int | None:
        """The most tokens in a request, if the server tells."""
        try:
            async with self._http.get(f"{self._url}/models", allow_redirects=False) as response:
                models = msgspec.json.decode(await response.read(), type=_Models).data
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError):
            return None
        return next((model.max_model_len for model in models if model.id == self._model), None)

    async def ask(
        self,
        prompt: Prompt,
        max_tokens: int = 1,
        *,
        measured: bool = True,
        samples: int = 1,
        fields: Mapping[str, object] | None = None,
    ) -> tuple[Request, str]:
        """The request's record and the answer's text. A failure is in the record, not raised.

        With several `samples`, the time to first token is their mean, and the text is the first's.
        """
        request, answer = Request(self.now(), measured=measured), ""
        self.requests.append(request)
        self._open += 1
        try:
            body = self._body(prompt, max_tokens, samples) | dict(fields or {})
            answer = await self._stream(request, body, samples)
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError) as error:
            request.error = f"{type(error).__name__}: {error}"[:300]
            self._failed += 1
        finally:
            request.latency = self.now() - request.sent
            self._open -= 1
        self._progress(
            f"{self.case}, {self.now():.0f} s: {len(self.requests)} sent, {self._open} open, "
            f"{self._failed} failed, last first token {request.ttft or 0:.2f} s"
        )
        return request, answer

    def _body(self, prompt: Prompt, max_tokens: int, samples: int) -> dict[str, object]:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._fields,
        }
        if samples > 1:
            body |= {"n": samples, "temperature": 1}  # vLLM refuses several greedy samples
        return body

    async def _stream(self, request: Request, body: dict[str, object], samples: int) -> str:
        answer = ""
        first_tokens: dict[int, float] = {}
        finish_reasons: dict[int, str | None] = dict.fromkeys(range(samples))
        # The standard encoder would add milliseconds to the first token of a long list of ids.
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        url = f"{self._url}/completions"
        async with self._http.post(url, data=data, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status} {await response.text(errors='replace')}")
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = msgspec.json.decode(line[5:], type=_Event)
                if event.error:
                    raise ValueError(event.error)
                for choice in event.choices:
                    if choice.index not in first_tokens and (choice.text or choice.finish_reason):
                        first_tokens[choice.index] = self.now() - request.sent
                        request.ttft = fmean(first_tokens.values())
                    if choice.index == 0:
                        answer += choice.text or ""
                    if choice.finish_reason:
                        finish_reasons[choice.index] = choice.finish_reason
                if usage := event.usage:
                    request.prompt_tokens = usage.prompt_tokens
                    request.output_tokens = usage.completion_tokens
                    if usage.prompt_tokens_details:
                        request.cached_tokens = usage.prompt_tokens_details.cached_tokens
        for reason in finish_reasons.values():
            if reason in (None, "abort", "error"):
                raise ValueError(f"the answer was cut short (finish_reason {reason})")
        return answer
