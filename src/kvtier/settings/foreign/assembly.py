"""Makes whole settings of a draft's parts. Some mean nothing without the others."""

from collections.abc import Container, Sequence

from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.settings.foreign import addresses, table
from kvtier.settings.foreign.draft import Draft, conflict
from kvtier.settings.foreign.rules import Becomes
from kvtier.settings.given import Given, canonical


def assemble(draft: Draft, ours: Sequence[Given]) -> list[Given]:
    """One of `ours` may take the place of what would be refused."""
    own = {each.name: each for each in sorted(ours, key=lambda each: each.source)}
    for setting in own.keys() & {"remote", "socket"}:
        _give_way(draft, own[setting])
    _disk(draft, own)
    _remote(draft)
    _socket(draft)
    problems = []
    for origin, rule in draft.refusals:
        if rule.unless in own:
            draft.note(conflict(rule.unless, own[rule.unless].origin, origin))
        else:
            problems.append(printable(f"{origin} is not supported: {rule.instead}", keep=""))
    if problems:
        raise UserError(
            "\n".join([*problems, "Unset what is only left over. See docs/migration.md."])
        )
    return list(draft.parts.values())


def _give_way(draft: Draft, own: Given) -> None:
    """The parts of an address that ours replaces need not make sense to kvtier."""
    for name, part in list(draft.parts.items()):
        is_part = name.partition(".")[0] == own.name or name.startswith(f"{own.name}_")
        if is_part and part.source < own.source:
            del draft.parts[name]
            if part.value != own.value:
                draft.note(conflict(own.name, own.origin, part.origin))


def _disk(draft: Draft, own: Container[str]) -> None:
    disk, size = draft.parts.get("disk"), draft.parts.get("disk_size")
    backend = draft.parts.pop("disk.backend", None)
    off = next((each for each in (size, backend) if each and each.value in (0, "cpu")), None)
    if off:
        draft.parts.pop("disk_size", None)
        if disk:
            draft.no_effect(draft.parts.pop("disk").origin, f"{off.origin} is {off.value}")
    elif size and not disk and "disk" not in own:
        draft.no_effect(draft.parts.pop("disk_size").origin, "no directory is named")
    elif disk and not size and "disk_size" not in own:
        draft.note(f"{disk.origin} has no size, so disk_size is half of the free space")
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
        draft.no_effect(parts[name].origin, "no remote store needs it")
    if "remote_lend" in draft.parts and not url.startswith("mooncake"):
        draft.no_effect(draft.parts.pop("remote_lend").origin, "it is for Mooncake")


def _socket(draft: Draft) -> None:
    if parts := draft.pop_parts_of("socket"):
        path = addresses.socket({name: part.value for name, part in parts.items()})
        origin = " and ".join(part.origin for part in parts.values())
        draft.put(Given("socket", path, origin, max(part.source for part in parts.values())))
