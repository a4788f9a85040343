"""Lists of tiers: LMCache's `--l2-adapter` and `--l1-manager`, and vLLM's `secondary_tiers`."""

from collections.abc import Callable

from kvtier.errors import UserError
from kvtier.settings.foreign import table
from kvtier.settings.foreign.draft import Draft
from kvtier.settings.foreign.rules import Becomes, Refused
from kvtier.settings.given import Given, canonical
from kvtier.settings.paths import parse_path

_ADDED_UP = ("ram", "disk", "disk_size")


def add_tiers(
    draft: Draft, origin: str, tiers: list[list[Given]], take: Callable[[Draft, Given], None]
) -> None:
    """Each tier is a list of keys, which `take` translates."""
    together: dict[str, Given] = {}
    unsized = []
    for keys in tiers:
        tier = Draft()
        _read(tier, origin, keys, take)
        if "disk" in tier.parts and "disk_size" not in tier.parts:
            unsized += tier.parts["disk"].value
        draft.notes += tier.notes
        draft.refusals += tier.refusals
        for name, part in tier.parts.items():
            if name in together and name == "remote":
                raise UserError("kvtier has one remote tier: keep one of the stores")
            if name in together and name in _ADDED_UP:
                part = part._replace(value=together[name].value + part.value)
            together[name] = part
    if unsized and "disk_size" in together:
        draft.note(f"{unsized[0]!r} has no size, so it shares that of the others in {origin}")
    for part in together.values():
        draft.put(part)


def _read(
    tier: Draft, origin: str, keys: list[Given], take: Callable[[Draft, Given], None]
) -> None:
    kind = next((key for key in keys if key.name == "type"), None)
    if kind is None:
        raise UserError('each tier needs a type, like {"type": "fs", ...}')
    origin = f"the {str(kind.value)[:40]!r} tier of {origin}"
    rule = table.TIER_TYPES.find(canonical(kind.value))
    if not isinstance(rule, Becomes):
        tier.refusals.append((origin, rule if isinstance(rule, Refused) else table.NO_STORE))
        return
    if rule.target == "remote":
        tier.put(Given("remote", rule.value, origin, kind.source))
    for key in keys:
        if key is not kind:
            take(tier, key)
    if rule.target not in tier.parts:
        raise UserError(f"{origin} lacks its {'directory' if rule.target == 'disk' else 'size'}")
    size, sharing = tier.parts.pop("disk_size", None), tier.parts.pop("disk.sharing", None)
    if rule.target == "disk":
        _place_directory(tier, size, sharing)
    else:
        for unused in filter(None, (size, sharing)):
            tier.no_effect(unused.origin, "it is for a directory")


def _place_directory(tier: Draft, size: Given | None, sharing: Given | None) -> None:
    disk = tier.parts.pop("disk")
    is_shared = sharing and canonical(sharing.value) in ("true", "remote")
    if is_shared:
        tier.put(disk._replace(name="remote", value=f"fs://{parse_path(str(disk.value))}"))
    else:
        tier.put(disk._replace(value=[disk.value]))
    if size and size.value:  # a tier's 0 stands for no limit
        tier.put(size._replace(name="remote_size" if is_shared else "disk_size"))
