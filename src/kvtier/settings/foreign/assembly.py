"""Makes whole settings of a draft's parts. Some mean nothing without the others."""

from collections.abc import Sequence

from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.settings.foreign import addresses, table
from kvtier.settings.foreign.draft import Draft, conflict
from kvtier.settings.foreign.rules import Becomes
from kvtier.settings.given import Given, canonical


def assemble(draft: Draft, ours: Sequence[Given]) -> list[Given]:
    """One of `ours` may take the place of what would be refused."""
    own = {each.name: each.origin for each in ours}
    _disk(draft, has_own="disk" in own)
    _remote(draft)
    _socket(draft)
    problems = []
    for origin, rule in draft.refusals:
        if rule.unless in own:
            draft.note(conflict(rule.unless, own[rule.unless], origin))
        else:
            problems.append(printable(f"{origin} is not supported: {rule.instead}", keep=""))
    if problems:
        raise UserError("\n".join([*problems, "docs/migration.md has every name."]))
    return list(draft.parts.values())


def _disk(draft: Draft, has_own: bool) -> None:
    size = draft.parts.get("disk_size")
    if size and not size.value:
        del draft.parts["disk_size"]
        if disk := draft.parts.pop("disk", None):
            draft.no_effect(disk.origin, f"{size.origin} is 0")
    elif size and not has_own and "disk" not in draft.parts:
        draft.no_effect(draft.parts.pop("disk_size").origin, "no directory is named")
    for unused in draft.pop_parts_of("disk").values():
        draft.no_effect(unused.origin, "it is for a tier in a list")


def _remote(draft: Draft) -> None:
    parts, url = draft.pop_parts_of("remote"), ""
    unused = {name: part.value for name, part in parts.items()}
    if remote := draft.parts.pop("remote", None):
        scheme, _, rest = str(remote.value).strip().partition("://")
        rule = table.SCHEMES.find(canonical(scheme))
        if isinstance(rule, Becomes):
            try:
                url = addresses.remote(rule.value, scheme.lower(), rest, unused)
            except UserError as error:
                raise UserError(f"{remote.origin}: {error}") from None
            draft.parts["remote"] = remote._replace(value=url)
        else:
            shown = f"{scheme[:40]}:// as " if rest else ""  # or it may be a password
            draft.refusals.append((shown + remote.origin, table.NO_STORE))
    for name in unused:
        draft.no_effect(parts[name].origin, "no store that needs it is named")
    if "remote_lend" in draft.parts and not url.startswith("mooncake"):
        draft.no_effect(draft.parts.pop("remote_lend").origin, "it is for Mooncake")


def _socket(draft: Draft) -> None:
    if parts := draft.pop_parts_of("socket"):
        path = addresses.socket({name: part.value for name, part in parts.items()})
        origin = " and ".join(part.origin for part in parts.values())
        draft.put(Given("socket", path, origin, max(part.source for part in parts.values())))
