"""Seeded traffic for the tests of the policies. A block is one token, so sizes count chunks."""

import heapq
import random
from collections.abc import Iterable
from functools import lru_cache

from xxhash import xxh3_128_digest

from kvtier.tools.simulate.trace import Request


@lru_cache(maxsize=4096)
def chain(name: object, length: int) -> list[bytes]:
    return [xxh3_128_digest(f"{name}/{depth}".encode()) for depth in range(length)]


def request(time: float, keys: list[bytes]) -> Request:
    return Request(time, len(keys), 1, keys)


def _arriving(chains: Iterable[list[bytes]], rng: random.Random) -> list[Request]:
    time = 0.0
    return [request(time := time + rng.expovariate(2), keys) for keys in chains]


def _popular(rng: random.Random, count: int, era: int = 0) -> list[list[bytes]]:
    """Documents of Zipf popularity, each followed by a question that is never asked again."""
    ranks = rng.choices(range(500), [1 / rank for rank in range(1, 501)], k=count)
    return [chain((era, rank), 4 + rank * 7 % 9) + chain(rng.random(), 1) for rank in ranks]


def zipf(count: int, seed: int = 0) -> list[Request]:
    rng = random.Random(seed)
    return _arriving(_popular(rng, count), rng)


def scan(count: int, seed: int = 0) -> list[Request]:
    """Zipf traffic, broken by runs of prompts that never return."""
    rng = random.Random(seed)
    chains = _popular(rng, count)
    for number in range(count):
        if number % 500 >= 350:
            chains[number] = chain(rng.random(), 12)
    return _arriving(chains, rng)


def shifting(count: int, seed: int = 0) -> list[Request]:
    """Zipf traffic whose documents are all replaced five times."""
    rng = random.Random(seed)
    return _arriving([keys for era in range(6) for keys in _popular(rng, count // 6, era)], rng)


def cycling(seconds: int, period: float = 15, length: int = 85) -> list[Request]:
    """30 growing conversations take turns. Every 10 s the oldest makes way for a new one."""
    requests = []
    turns = [0] * 30
    users = list(range(30))
    for step in range(int(seconds * 30 / period)):
        time, seat = step * period / 30, step % 30
        newest = 29 + int(time // 10)
        if (user := newest - (newest - seat) % 30) != users[seat]:
            users[seat], turns[seat] = user, 0
        turns[seat] += 1
        requests.append(
            request(time, chain("system", 4) + chain(user, length - 6 + turns[seat] // 3))
        )
    return requests


def agents(count: int, telling: str, seed: int = 0) -> list[Request]:
    """60 sessions of growing prompts. Only one fact tells a short gap from a long one.

    That is `telling`: "stop", "output", or "gaps", which are then alike for ten turns in a row.
    """
    rng, requests = random.Random(seed), []
    seats = [(60 * rng.random(), seat, 0) for seat in range(60)]  # the next turn of each session
    heapq.heapify(seats)
    for _ in range(count):
        time, session, turn = heapq.heappop(seats)
        coin = random.Random(f"{session}/{(session + turn) // 10}") if telling == "gaps" else rng
        slow = coin.random() < 0.5
        output = rng.choice([2000, 4000] if slow and telling == "output" else [50, 100])
        stop = ("end_turn" if slow else "tool_use") if telling == "stop" else ""
        keys = chain(("agent", session), 40)[: 16 + turn // 2]
        requests.append(Request(time, len(keys), 1, keys, output, stop))
        time += 3 + output / 50 + rng.expovariate(1 / (120 if slow else 15))
        going_on = turn < 40
        heapq.heappush(seats, (time, session, turn + 1) if going_on else (time, session + 60, 0))
    return requests


def loop(users: int, gap: float, rounds: int = 20) -> list[Request]:
    """The same prompts of 20 chunks in the same order, `gap` seconds apart."""
    return [request(step * gap, chain(step % users, 20)) for step in range(users * rounds)]
