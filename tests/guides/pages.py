"""The guides' blocks of shell, and all that differs when a test runs them."""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))

# Ports stay as they are, as each shell has a network of its own. `vllm` is vllm_shim.py.
SUBSTITUTIONS = {
    r"Qwen/Qwen3-8B": "{model}",
    r"--model-config config\.json": "--model-config {model}/config.json",
    r"/mnt/|/tmp/(?=kvtier\.sock)": "{folder}/",
    r"(\d)GB": r"\1MB",
    r"(\d)TB": r"\1GB",
    r"sleep 1\b": "sleep 0.1",
    r"REQUEST_ID": "edited",
    r"bench multi-round": "bench multi-round --qps 10 --time 3 --ram 50MB --disk-size 500MB",
}
NOT_RUN_HERE = {
    ("first-hour.md", "1. Install"): "it would change the tests' own environment",
    ("upgrade.md", "2. Install"): "it would change the tests' own environment",
    ("node.md", "4. Keep it running"): "it needs root's systemd. test_examples.py reads the unit",
    ("fleet.md", "4. Route chats to their KV"): "tests/e2e/test_routing.py runs it from the page",
}
_PARTS = re.compile(r"^#+ (?P<title>[^\n]*)|^```(?P<kind>\w*)\n(?P<body>.*?)^```", re.M | re.S)


class Block(NamedTuple):
    heading: str
    script: str
    shown: list[str]  # the lines of output that the page gives for it


def blocks_of(page):
    blocks, heading = [], ""
    for part in _PARTS.finditer(page.read_text()):
        heading = part["title"] or heading
        if part["kind"] == "sh":
            blocks.append(Block(heading, part["body"], []))
        elif part["kind"] == "text" and blocks:
            blocks[-1].shown.extend(filter(None, part["body"].splitlines()))
    return blocks


def substituted(text, **places):
    for old, new in SUBSTITUTIONS.items():
        text = re.sub(old, new.format(**places), text)
    return text


def has_line_like(output, line):
    """Figures, their units and the width of spaces may differ, and `...` stands for anything."""

    def shape(text):
        text = re.sub(r"\d[\d,.]*( [kMGT]?B\b)?", "0", text)
        return re.sub(r"[ \t]+", " ", text).strip()

    pattern = ".*".join(re.escape(shape(part)) for part in line.split("..."))
    return any(re.fullmatch(pattern, shape(each)) for each in output.splitlines())
