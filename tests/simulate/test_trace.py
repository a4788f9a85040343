import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.errors import UserError
from kvtier.tools.simulate import trace
from kvtier.tools.simulate.model import kv_bytes_per_token
from kvtier.tools.simulate.times import TimeUnit
from kvtier.tools.simulate.trace import read_trace


def line(timestamp=0, input_length=1100, hash_ids=(0, 1, 2), **more) -> str:
    return json.dumps(
        {"timestamp": timestamp, "input_length": input_length, "hash_ids": hash_ids, **more}
    )


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace.jsonl"

    def write_and_read(content: str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return write_and_read


def test_only_whole_blocks_count_and_times_are_sorted_seconds(read):
    lines = [line(2500), line(500, 40, [2**64, 7], block_tokens=16), line(0, 9, [])]
    shapes = [
        (r.time, r.prompt_tokens, r.block_tokens, len(r.keys)) for r in read("\n".join(lines))
    ]
    assert shapes == [(0, 9, 512, 0), (0.5, 40, 16, 2), (2.5, 1100, 512, 2)]


@pytest.mark.parametrize(
    ("stop", "spellings"),
    [
        ("", [None, "", "Unknown"]),
        ("tool_use", ["tool_use", "TOOL_CALLS", "function_call", " tool-calls "]),
        ("end_turn", ["end_turn", "Stop", "stop_sequence"]),
        ("max_tokens", ["max_tokens", "length"]),
        ("abort", ["abort", "cancelled"]),
    ],
)
def test_stop_is_read_as_the_apis_spell_it(read, caplog, stop, spellings):
    assert {r.stop for r in read("\n".join(line(stop=word) for word in spellings))} == {stop}
    assert not caplog.records


def test_output_length_is_optional(read, caplog):
    lines = [line(), *(line(output_length=value) for value in (None, 7, 7.0, "7"))]
    assert [r.output_tokens for r in read("\n".join(lines))] == [0, 0, 7, 7, 7]
    assert not caplog.records


def test_unknown_endings_count_as_absent_with_one_warning(read, caplog):
    values = ["\x1b[2Jlunch", -1, 1.5, True, ["\n"], {}, 10**400]
    lines = [line(), *(line(stop=value, output_length=value) for value in values)]
    assert {(r.output_tokens, r.stop) for r in read("\n".join(lines))} == {(0, "")}
    (warning,) = caplog.messages
    assert re.search("ignored 14 unknown .*lunch.* on line 2", warning)
    assert warning.isprintable()


def test_a_key_names_the_whole_prefix(read):
    first, second, third = read("\n".join(line(0, 1024, ids) for ids in ([1, 2], [1, 3], [4, 2])))
    assert first.keys[0] == second.keys[0]
    assert len({first.keys[1], second.keys[1], third.keys[1]}) == 3


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 10**13), st.lists(st.integers(0, 9), max_size=3)), min_size=1
    ),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    zipped=st.booleans(),
)
def test_the_way_a_trace_was_saved_does_not_matter(read, rows, newline, encoding, zipped):
    plain = read("\n".join(line(time, 1100, ids) for time, ids in rows))
    saved = "".join(line(time, 1100, ids, user="x") + newline for time, ids in rows)
    content = saved.encode(encoding)
    assert read(gzip.compress(content) if zipped else content) == plain
    assert len(plain) == len(rows)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"timestamp":']), st.binary(max_size=40))
def test_arbitrary_bytes_give_a_user_error(read, start, rest):
    with pytest.raises(UserError):
        read(start + rest)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line()[:-9], "truncated"),
        ('{"timestamp": 0, "input_length": 5}', "hash_ids"),
        (line(input_length=-1), "input_length"),
        (line(timestamp="nan"), "timestamp"),
        (line(hash_ids=[None]), "hash_ids[0]"),
        (line(block_tokens=0), "block_tokens"),
        (line(input_length=48), 'add "block_tokens"'),
    ],
)
def test_a_bad_line_is_named_by_number(read, bad, cause):
    with pytest.raises(UserError, match=f"line 3: .*{re.escape(cause)}.*Each line"):
        read(f"{line()}\n\n{bad}\n")


def test_a_missing_or_cut_file_is_explained(read, tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_trace(tmp_path / "absent")
    with pytest.raises(UserError, match="damaged gzip"):
        read(gzip.compress(line().encode())[:-12])


def test_a_small_gzip_with_a_huge_line_is_refused_before_its_end(read):
    two_gigabytes = gzip.compress(b"0" * 2**20) * 2048
    with pytest.raises(UserError, match="line 1 has more than 16,777,216 characters"):
        read(two_gigabytes + b"damage, which is never reached")


@pytest.mark.parametrize(
    ("limit", "most", "what"),
    [
        ("_MOST_LINES", 20, "lines"),
        ("_MOST_HASH_IDS", 30, "hash_ids"),
        ("_MOST_CHARACTERS", 10 * len(line() + "\n\n"), "characters"),
    ],
)
def test_a_trace_may_reach_each_limit_but_not_pass_it(read, monkeypatch, limit, most, what):
    monkeypatch.setattr(trace, limit, most)
    assert len(read(f"{line()}\n\n" * 10)) == 10
    with pytest.raises(UserError, match=f"more than {most} {what}: replay a part"):
        read(f"{line()}\n\n" * 11 + "never reached")


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 100_000], ids=["digits", "depth"])
def test_a_monstrous_value_is_a_bad_line(read, value):
    with pytest.raises(UserError, match="line 1: "):
        read(line(hash_ids=["?"]).replace('"?"', value))


@pytest.mark.parametrize(
    "text",
    ['{"text_config":' * 100_000, f'{{"num_hidden_layers": {10**400}, "kv_lora_rank": 1}}', None],
    ids=["depth", "digits", "endless"],
)
def test_a_monstrous_model_config_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text or "")
    with pytest.raises(UserError, match="is not a model's config"):
        kv_bytes_per_token(tmp_path if text else Path("/dev/zero"))


@pytest.mark.parametrize(
    ("unit", "per_second", "first"),
    [
        ("s", 1, 1_760_000_000),
        ("us", 10**6, 1_760_000_000),
        ("ns", 10**9, 1_760_000_000),
        ("s", 1, 0),
    ],
)
def test_timestamps_in_another_unit_are_not_misread_in_silence(
    tmp_path, caplog, unit, per_second, first
):
    seconds, path = [first + number / 2 for number in range(10)], tmp_path / "trace"
    path.write_text("\n".join(line(time * per_second) for time in seconds))
    assert [request.time for request in read_trace(path, TimeUnit(unit))] == seconds
    read_trace(path, TimeUnit.MS)
    assert not caplog.records
    read_trace(path)
    (warning,) = caplog.messages
    assert f"--time-unit {unit}," in warning


@pytest.mark.parametrize(("first", "gap"), [(0, 2), (0, 0), (1_760_000_000_000, 0.5)])
def test_milliseconds_need_no_unit(read, caplog, first, gap):
    assert len(read("\n".join(line(first + gap * number) for number in range(10)))) == 10
    assert not caplog.records


def test_blocks_that_are_larger_than_stated_give_a_warning(read, caplog):
    read(line(0, 4096, [1, 2, 3, 4], block_tokens=1024))
    assert not caplog.records
    read(line(0, 4096, [1, 2, 3, 4], block_size=1024))
    assert "4 hash_ids for 8 blocks" in caplog.text
