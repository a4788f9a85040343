"""One user's chat, in which every answer becomes part of the next prompt."""

from collections.abc import Iterable

from kvtier.tools.bench.client import Client
from kvtier.tools.bench.results import Figure, Request
from kvtier.tools.bench.text import fresh_text

QUESTION_TOKENS = 16


class Conversation:
    def __init__(self, user: int, history: str) -> None:
        self._user, self._history = user, history
        self._turns = self._computed_tokens = 0

    async def speak(self, client: Client, answer_len: int, *, measured: bool) -> Request:
        prompt = self._history + fresh_text(QUESTION_TOKENS)
        request, answer = await client.ask(prompt, answer_len, measured=measured)
        self._turns += 1
        request.user, request.turn = self._user, self._turns
        request.reusable_tokens = self._computed_tokens
        if not request.error:
            self._history = prompt + answer
            # An answer's last token is never fed back, so it has no KV.
            self._computed_tokens = max(0, request.prompt_tokens + request.output_tokens - 1)
        return request


def reuse(requests: Iterable[Request]) -> list[Figure]:
    """The share of reusable tokens that came from any cache, if the server reports them."""
    measured = [request for request in requests if request.measured]
    reusable = sum(request.reusable_tokens for request in measured)
    if not reusable or all(request.cached_tokens is None for request in measured):
        return []
    reused = sum(min(request.cached_tokens or 0, request.reusable_tokens) for request in measured)
    return [Figure("reusable tokens reused", 100 * reused / reusable, "%", "higher")]
