from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.errors import UserError
from kvtier.settings import FIELD_TYPES, Settings, describe, load_settings, to_environment
from kvtier.settings.quotas import parse_quotas
from kvtier.settings.sizes import format_size, parse_size

GB, GIB = 10**9, 2**30
TOML = '# café\nram = "50GB"\ndisk = ["/a", "/b"]\ndisk-size = "0.5TiB"\n'
quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.mark.parametrize("text", ["50GB", "50 gb", "50G", " 50\u00a0GB ", ".05TB", "50000000000"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 50 * GB


@pytest.mark.parametrize("text", ["0.5TiB", "512Gi", "512 gib"])
def test_binary_sizes(text):
    assert parse_size(text) == 512 * GIB


@pytest.mark.parametrize("text", ["50", "1,500GB", "50Gb"])
def test_an_ambiguous_size_is_not_guessed(text):
    with pytest.raises(UserError, match="ambiguous"):
        parse_size(text)


@quick
@given(st.binary().map(lambda data: data.decode("latin-1")) | st.text("0159.,-e_ kMGiBb²٣"))
def test_any_text_is_a_size_or_a_message(text):
    try:
        assert 0 <= parse_size(text) <= 2**62
    except UserError as error:
        assert repr(text[:40]) in str(error)


@quick
@given(st.integers(0, 10**15))
def test_a_shown_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding, newline):
    (path := tmp_path / "kvtier.toml").write_text(TOML, encoding, newline=newline)
    expected = Settings(ram=50 * GB, disk=("/a", "/b"), disk_size=512 * GIB)
    assert load_settings({"config": path}, {}) == expected


def test_a_copy_path_is_taken_as_typed_and_an_unknown_one_is_refused():
    assert load_settings({}, {"KVTIER_COPY_PATH": "Kernel "}).copy_path == "kernel"
    with pytest.raises(UserError, match="batch, kernel, plain, or auto"):
        load_settings({"copy_path": "triton"}, {})


def test_every_choice_is_taken_in_any_case_and_other_text_is_kept():
    kinds = {name: get_args(kind)[0] for name, kind in FIELD_TYPES.items()}
    choices = {name: get_args(kind) for name, kind in kinds.items() if get_origin(kind) is Literal}
    assert {"eviction_policy", "copy_path"} <= choices.keys()
    for name, values in choices.items():
        for value in values:
            loaded = load_settings({name: f" {value.upper()}", "disk": "/A", "group": "B"}, {})
            assert (getattr(loaded, name), loaded.disk, loaded.group) == (value, ("/A",), "B")


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (path := tmp_path / "kvtier.toml").write_text("chunk_size = 32\ntimeout = 1\nhttp_port = 1")
    variables = {"KVTIER_CONFIG": str(path), "KVTIER_TIMEOUT": "2", "KVTIER_HTTP_PORT": "2"}
    expected = Settings(chunk_size=32, timeout=2, http_port=3)
    assert load_settings({"http_port": "3"}, variables) == expected


@pytest.mark.fault(16)
@pytest.mark.parametrize(
    ("keys", "variables", "message"),
    [
        ({"disk_sise": "1GB"}, {}, "'disk_sise' .* did you mean 'disk_size'"),
        ({}, {"KVTIER_RAMM": "1GB"}, "KVTIER_RAMM: did you mean KVTIER_RAM"),
        ({"disk_size": "1GB"}, {}, "disk is not"),
        ({"disk": ["/a", "/a/"]}, {}, "twice"),
        ({"timeout": "nan"}, {}, "Bad timeout"),
        ({"socket": "/" + "s" * 200}, {}, "shorter"),
        ({"remote": "cache:6379"}, {}, "must look like"),
        ({"lmcache.mp.host": "tcp://elsewhere"}, {}, "--remote"),
    ],
)
def test_a_wrong_setting_is_named(keys, variables, message):
    with pytest.raises(UserError, match=message):
        load_settings(keys, variables)


def test_the_variables_of_a_kubernetes_service_are_not_mistakes():
    variables = {"KVTIER_SERVICE_HOST": "host", "KVTIER_PORT": "tcp://host:6880"}
    assert load_settings({}, variables) == Settings()


@pytest.mark.parametrize("disk", [("/a", "/b"), ("/dev/disk/by-path/pci-0000:00:1f.2",)])
def test_settings_survive_the_environment(disk):
    chosen = Settings(ram=4096, disk=disk, disk_direct=False, http_port=0, autostart=True)
    assert load_settings({}, to_environment(chosen)) == chosen


def test_secrets_are_not_shown():
    chosen = Settings(remote="valkey://user:sesame@host:1?password=sesame", http_token="sesame")
    assert "sesame" not in str(describe(chosen))


def test_the_variables_of_kvbm_work_as_they_are(caplog):
    names = {
        "CPU_CACHE_GB": "50",
        "DISK_CACHE_GB": "500",
        "DISK_CACHE_DIR": "/raid",
        "DISK_DISABLE_O_DIRECT": "true",
        "DISABLE_DISK_OFFLOAD_FILTER": "1",
        "LEADER_WORKER_INIT_TIMEOUT_SECS": "120",
        "METRICS_PORT": "6881",
    }
    assert load_settings({}, {f"DYN_KVBM_{k}": v for k, v in names.items()}) == Settings(
        ram=50 * GB,
        disk=("/raid",),
        disk_size=500 * GB,
        disk_direct=False,
        start_timeout=120,
        http_port=6881,
    )
    assert "OFFLOAD_FILTER' has no effect" in caplog.text


def test_an_lmcache_port_names_the_same_socket_for_server_and_engine():
    server = load_settings({"port": "6555", "l1-size-gb": "100", "eviction-policy": "LRU"}, {})
    engine = load_settings({"lmcache.mp.host": "tcp://localhost", "lmcache.mp.port": 6555}, {})
    assert server == Settings(ram=100 * GIB, eviction_policy="lru", socket=engine.socket)
    assert engine.socket != load_settings({"port": "6556"}, {}).socket


@pytest.mark.parametrize(
    "text", ["5400", 5400, "5400s", "90m", " 90 MIN ", "1.5h", "1.5 Hours", ".0625d"]
)
def test_an_age_limit_as_people_type_it(text):
    assert load_settings({"max_age": text}, {}).max_age == 5400


@pytest.mark.parametrize("text", ["", "0", "-1h", "1M", "1,5h", "1h30m", "500ms", "soon", True])
def test_an_unclear_age_limit_is_refused(text):
    with pytest.raises(UserError, match="Bad max_age"):
        load_settings({"max_age": text}, {})


@pytest.mark.parametrize(
    "given",
    [["1GB", "00FF00FF00FF00FF = 2 gb"], ["00ff00ff00ff00ff=2GB", 10**9]],
)
def test_quotas_are_read_and_survive_the_environment(given):
    settings = load_settings({"ram_quota": given, "max_age": "7d"}, {})
    assert parse_quotas(settings.ram_quota) == {"": GB, "00ff00ff00ff00ff": 2 * GB}
    assert load_settings({}, to_environment(settings)) == settings


@pytest.mark.parametrize(
    "given", [["1GB", "2GB"], "0GB", "10", "sesame=1GB", "sesame:1GB", "sesame", {"sesame": "1GB"}]
)
def test_an_unclear_quota_is_refused_without_showing_a_salt(given):
    with pytest.raises(UserError, match="Bad ram_quota") as refusal:
        load_settings({"ram_quota": given}, {})
    assert "sesame" not in str(refusal.value)


def test_none_lifts_a_limit_of_an_earlier_source():
    variables = {"KVTIER_MAX_AGE": "1h", "KVTIER_RAM_QUOTA": "1GB"}
    assert load_settings({"max_age": "None", "ram_quota": ["none"]}, variables) == Settings()
    assert parse_quotas(["1GB", "unsalted=none"])["unsalted"] > 10**18
