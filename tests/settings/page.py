"""The tables of docs/migration.md. `python -m tests.settings.page` writes them into it."""

from pathlib import Path

from kvtier.settings.foreign import table
from kvtier.settings.foreign.rules import Becomes, Holds, NoEffect, Refused, Table

PAGE = Path(__file__).parents[2] / "docs/migration.md"
START = "## Every name\n"
PREFACE = """
A `*` stands for any text, and the first row that fits counts. A refused name that is off, like
`enable_pd: false`, has no effect. These are the names of LMCache 0.3 to 0.5, vLLM 0.32 to 0.35 and
SGLang 1.0.
"""
FIRST = ("LMCACHE", "LMCACHE_SERVER", "LMCACHE_CLIENT", "VLLM_FLAGS", "VLLM_KEYS", "KVBM")
FOUND = {name: each for name, each in vars(table).items() if isinstance(each, Table)}
TABLES = list(({name: FOUND[name] for name in FIRST} | FOUND).values())
UNITS = {
    "GiB": ", in GiB",
    "GB": ", in GB",
    "bytes": ", in bytes",
    "list": ", with commas between directories",
    "opposite": ", the other way round",
    "file": ", read from that file",
}
PARTS = {"disk.sharing": "a shared directory, as a `file://` `remote`, if `true` or `REMOTE`"}
PARTS["disk.backend"] = "no disk, if it is `cpu`"


def spelled(place, name):
    if place in (table.LMCACHE_SERVER, table.VLLM_FLAGS, table.SGLANG_FLAGS):
        return "--" + name.replace("_", "-")
    if place is table.SCHEMES:
        return name.replace("_", "-") + "://"
    return f"DYN_KVBM_{name.upper()}" if place is table.KVBM else name


def link(place):
    anchor = "".join(c for c in place.title.lower() if c.isalnum() or c in " -_").replace(" ", "-")
    return f"[{place.title[0].lower()}{place.title[1:]}](#{anchor})"


def meaning(rule):
    match rule:
        case NoEffect():
            return f"no effect: {rule.why}"
        case Refused():
            return f"**refused:** {rule.instead}" + f", unless it is `{rule.harmless}`" * bool(
                rule.harmless
            )
        case Holds(what="tiers"):
            return f"a tier each: see {link(table.TIER_TYPES)} and {link(rule.table)}"
        case Holds():
            return f"see {link(rule.table)}"
        case Becomes():
            setting, _, part = rule.target.partition(".")
            text = PARTS.get(rule.target) or f"the {part} of " * bool(part) + f"`{setting}`"
            text += UNITS.get(rule.unit, "") + f" for each {rule.each}" * bool(rule.each)
            return text + f", as `{rule.value}`" * bool(rule.value)


def tables():
    lines = [START + PREFACE]
    for place in TABLES:
        lines += [f"### {place.title}\n", "| name | becomes |", "| --- | --- |"]
        for names, rule in place.rules.items():
            shown = ", ".join(f"`{spelled(place, name)}`" for name in names.split())
            lines.append(f"| {shown} | {meaning(rule)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0] + tables())
