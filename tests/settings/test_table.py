"""The table of other caches' names, against their own lists and against the manual."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.errors import UserError
from kvtier.settings import FIELD_TYPES, set_up
from kvtier.settings.foreign import server_flags, table
from kvtier.settings.foreign.rules import Becomes, NoEffect
from kvtier.settings.given import canonical
from kvtier.tools.doctor import understood
from kvtier.tools.launch import plan_launch
from tests.settings import page

LMCACHE_NAMES = Path(__file__).with_name("lmcache_names.txt").read_text().partition("\n")[2].split()
NEWEST_VLLM = Path(__file__).parents[2] / ".venv/vllm-newest/vllm"


def test_the_migration_page_is_the_table():
    written = page.START + page.PAGE.read_text().partition(page.START)[2]
    assert written == page.tables(), "run: python -m tests.settings.page"


def test_every_name_of_lmcache_is_known():
    def rule(name):
        is_flag = name.startswith("--")
        return server_flags.rule_of(canonical(name[2:])) if is_flag else table.LMCACHE.find(name)

    assert len(LMCACHE_NAMES) > 200
    assert [name for name in LMCACHE_NAMES if not rule(name)] == []


def test_every_key_and_tier_of_vllms_offloading_is_known():
    installed = find_spec("vllm")
    if installed is None:
        pytest.skip("needs vLLM")
    keys, tiers = set(), set()
    for root in (Path(installed.origin).parent, NEWEST_VLLM):
        files = [*root.glob("v1/*kv_offload/**/*.py"), *root.glob("distributed/**/*offload*.py")]
        files += root.glob("distributed/**/offloading/*.py")
        text = "".join(file.read_text() for file in files)
        keys |= set(re.findall(r'extra_config(?:\.get\(|\[)\s*"(\w+)"', text))
        tiers |= set(re.findall(r'register_tier\(\s*"(\w+)"', text))
    assert "cpu_bytes_to_use" in keys and "fs" in tiers
    assert [key for key in keys if not table.VLLM_KEYS.find(key)] == []
    assert [tier for tier in tiers if not table.TIER_TYPES.find(tier)] == []


@pytest.mark.parametrize("place", page.TABLES, ids=lambda place: place.title)
def test_each_row_can_be_reached_and_leads_to_a_setting(place):
    for names, rule in place.rules.items():
        assert [name for name in names.split() if place.find(name) is not rule] == []
        assert not isinstance(rule, Becomes) or rule.target.partition(".")[0] in FIELD_TYPES


def test_each_name_without_meaning_gets_one_line():
    names = [name for name in LMCACHE_NAMES if isinstance(table.LMCACHE.find(name), NoEffect)]
    found = set_up(environ={f"LMCACHE_{name.upper()}": "1" for name in names})
    assert [note.split("'")[1] for note in found.notes] == [f"LMCACHE_{n.upper()}" for n in names]
    assert found.origins == {}


WORDS = [name for place in page.TABLES for name in place.names] + ["type"] * 30
SCALARS = (
    st.sampled_from(
        [*WORDS, "redis://", "s3://a.b", "fs://", "mooncakestore://a", "/a,/b", "[", ","]
    )
    | st.text(max_size=5)
    | st.integers()
    | st.floats()
    | st.booleans()
    | st.none()
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=5,
)
KEYS = [f"lmcache.{name}" for name in table.LMCACHE.names[:20]] + table.LMCACHE_CLIENT.names
KEYS += table.VLLM_KEYS.names[:10] + table.VLLM_FLAGS.names


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_value_gives_settings_or_a_message(keys):
    try:
        lines = set_up(keys=keys, environ={}).notes
    except UserError as error:
        lines = [str(error)]
    assert all(lines)


def test_the_example_of_the_migration_page(monkeypatch):
    exports, command, *printed = re.search(r"```console\n(.*?)\n```", page.PAGE.read_text(), re.S)[
        1
    ].splitlines()
    for pair in exports.split()[2:]:
        monkeypatch.setenv(*pair.split("="))
    launch = plan_launch({}, command.partition(" -- ")[2].split())
    assert list(understood.lines(launch.set_up, launch)) == printed
