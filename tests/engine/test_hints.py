import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.engine.scheduler.hints import Hints, Release, Retain, Warm

ALL = sys.maxsize


def read(params):
    hints = Hints()
    hints.read_params(params)
    return hints


def envelope(*actions, version="0.1"):
    listed = [
        {"action_id": "a", "action_type": kind, "action_version": "1.0", "payload": payload}
        for kind, payload in actions
    ]
    return {"kv_hints": {"protocol_version": version, "message_id": "m", "actions": listed}}


@pytest.mark.parametrize(
    ("params", "tokens"),
    [
        ({}, ALL),
        ({"kvtier": {"store": True}, "lmcache.skip_save": False, "max_offload_tokens": None}, ALL),
        *[({"kvtier": {"store": no}}, 0) for no in (False, "false", "False", 0, "0")],
        *[({"lmcache.skip_save": yes}, 0) for yes in (True, "true", "TRUE", 1)],
        *[({"max_offload_tokens": count}, int(count)) for count in (0, 512, "512")],
        *[(near, 0) for near in ({"kvtier.store": False}, {"lmcache": {"skip_save": True}})],
        ({"kvtier_handoff": "a", "kvtier_errors": []}, ALL),
        ({"kvtier": {"store": True}, "max_offload_tokens": 5}, 5),
    ],
)
def test_opt_outs(params, tokens):
    assert read(params) == Hints(tokens)


@pytest.mark.parametrize(
    "params",
    [
        {"kvtier": {"stroe": False}},
        {"kvtier": {"store": "never"}},
        {"kvtier": False},
        {"kvtier_stor": 0},
        {"KVTier": {"store": False}},
        {"max_offload_tokens": -1},
        {"max_offload_tokens": True},
        {"lmcache.skip_save": "please"},
    ],
)
def test_what_may_have_been_an_opt_out_is_one_and_is_reported(params):
    hints = read(params)
    assert hints.store_tokens == 0 and "nothing of this request is stored" in hints.problems[0]


def test_both_forms_give_the_same_actions():
    short = {"release": "old", "retain": {"lease_id": "new", "ttl_s": 9000}, "warm": "other"}
    long = envelope(
        ("cpu.release", {"lease_id": "old"}),
        ("kvcr.anything", {}),
        ("cpu.retain", {"lease_id": "new", "ttl_s": 9000}),
        ("kvtier.warm", {"lease_id": "other"}),
    )
    expected = Hints(actions=[Release("old"), Retain("new", 9000), Warm("other")])
    assert read({"kvtier": short}) == read(long) == expected
    assert (Retain("a", 9000).seconds, Retain("a").seconds) == (3600, 300)


@pytest.mark.parametrize(
    "params",
    [
        {"kvtier": {"retain": {"ttl_s": 5}}},
        {"kvtier": {"retain": {"lease_id": "a", "ttl": 5}}},
        {"kvtier": {"retain": {"lease_id": "a", "ttl_s": float("nan")}}},
        {"kvtier": {"warm": True}},
        {"kvtier": {"retain": "\ud800"}},
        envelope(("cpu.retian", {"lease_id": "a"})),
        envelope(("cpu.retain", {"lease_id": "a"}), version="0.2"),
    ],
)
def test_a_bad_hint_is_reported_and_stops_no_store(params):
    hints = read(params)
    assert (hints.store_tokens, hints.actions, len(hints.problems)) == (ALL, [], 1)


NAMES = "kvtier store retain warm lease_id ttl_s kv_hints actions max_offload_tokens".split()  # noqa: SIM905
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
JSON = st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(st.sampled_from(NAMES), v))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(NAMES), JSON))
def test_no_value_fails_a_request(params):
    assert read(params).store_tokens >= 0
