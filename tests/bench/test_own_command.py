import random
import sys

import pytest

from kvtier.errors import UserError
from kvtier.tools.bench.own.command import parse

START = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "org/model-1.5B"]
HARMLESS = [
    ["--max-num-batched-tokens", "512"],
    ["--tokenizer=org/tokenizer"],
    ["-tp", "2"],
    ["--api-server-count", "2"],
    ["--hf-overrides", '{"eos_token_id": 2}'],
    ["--enforce_eager"],
]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def spelled(rng, flag, value):
    flag = rng.choice([flag, "--" + flag[2:].replace("-", "_")])
    return rng.choice([[flag, value], [f"{flag}={value}"]])


def among_others(rng, *flags):
    groups = [*flags, *rng.sample(HARMLESS, rng.randrange(len(HARMLESS)))]
    rng.shuffle(groups)
    return START + [word for group in groups for word in group]


def test_secrets_are_found_and_hidden_in_every_spelling():
    for seed in range(300):
        rng = random.Random(seed)
        key, token = (f"s{rng.getrandbits(64):x}{rng.choice(['', '=', '.a_b'])}" for _ in "ab")
        words = among_others(rng, spelled(rng, "--api-key", key), spelled(rng, "--hf-token", token))
        command = parse(words)
        assert (list(command.words), command.api_key) == (words, key)
        assert command.shown.count("(set)") == 2
        for text in (command.shown, command.hide_secrets(repr(words))):
            assert key not in text and token not in text and "org/model-1.5B" in text


def test_what_cannot_be_measured_is_refused_in_every_spelling():
    flags = ["--kv-transfer-config", "--kv-offloading-size", "--uds", "--ssl-certfile"]
    flags += ["--ssl-keyfile", "--headless", "--grpc", "--disable-log-stats"]
    for seed in range(300):
        rng = random.Random(seed)
        flag = rng.choice(flags)
        words = among_others(rng, spelled(rng, flag + rng.choice(["", ".key"]), "4"))
        with pytest.raises(UserError, match=f"take {flag} out of the command"):
            parse(words)


@pytest.mark.parametrize(
    "command",
    [
        "--api-key first sesame",
        "--hf-tok sesame",
        '--model-loader-extra-config {"s3_secret_access_key":"sesame"}',
        "--model-loader-extra-config.s3_secret_access_key sesame",
        "--otlp-traces-endpoint=http://me:sesame@localhost",
        "HF_TOKEN=sesame",
        "--otlp-traces-endpoint https://localhost/v1?token=sesame",
        '--model-loader-extra-config {"token":"sesame"}',
        "--model-loader-extra-config.token sesame",
        '--hf-overrides {"api_key":"sesame"}',
        "CONNECTION=AccountKey=sesame;x",
    ],
)
def test_other_secrets_are_hidden(command):
    assert "sesame" not in parse([*START, *command.split()]).shown


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("", "like: -- vllm serve"),
        ("./serve.sh", "like: -- vllm serve"),
        ("kvtier run --ram 1GB -- vllm serve m", "take `kvtier run`"),
        ("/nowhere/vllm serve m", "Cannot find"),
        ("CUDA_VISIBLE_DEVICES=0 vllm serve m", "set CUDA_VISIBLE_DEVICES before"),
        ("docker run image vllm serve m", "in the same container"),
        ("vllm serve m --kv_cache_memory_bytes=1G", "give one"),
        ("env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True vllm serve m", "cumem-allocator"),
        ("vllm serve m --api-key clé", "printable ASCII"),
    ],
)
def test_mistakes_are_explained(command, advice):
    with pytest.raises(UserError, match=advice):
        parse(command.split(), frozenset({"device"}))


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("kv_transfer_config:\n  kv_role: kv_both", True),
        ('{"kv-offloading-size": 4}', True),
        ("port: 1\r\nheadless: true\r\n", True),
        ("headless: false\nuds: null", False),
        ("# kv-transfer-config: {}\nmodel: clouds:v1", False),
    ],
)
def test_the_config_file_counts_too(tmp_path, text, refused):
    (path := tmp_path / "vllm.yaml").write_text(text)
    words = [*START, "--config", str(path)]
    if refused:
        with pytest.raises(UserError, match=r"out of '.*vllm\.yaml'"):
            parse(words)
    else:
        assert list(parse(words).words) == words


def test_the_key_is_the_one_that_vllm_will_ask_for(tmp_path, monkeypatch):
    assert parse(START).api_key is None
    monkeypatch.setenv("VLLM_API_KEY", "outer")
    assert parse(START).api_key == "outer"
    assert parse(["env", "VLLM_API_KEY=inner", *START]).api_key == "inner"
    assert parse([*START, "--api-key=old", "--api-key", "new", "spare"]).api_key == "new"
    (path := tmp_path / "vllm.yaml").write_text("api-key: filed")
    command = parse([*START, "--config", str(path)])
    assert command.words[-2:] == ("--api-key", command.api_key)
