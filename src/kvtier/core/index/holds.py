"""The one way to keep a chunk: a hold, with a strength and an owner. All counting is here."""

import math
from collections.abc import Callable, Sequence

from kvtier.core.index.entry import Account, Chunk, Claim, Entry, Hold, Slot, SlotState, Strength
from kvtier.core.index.index import Index


class Holds:
    """Entries with a single holder share one table of holds, so such a table is never changed."""

    def __init__(self, index: Index, free: Callable[[Slot], None]) -> None:
        self.pins = 0
        self.charged = 0  # to all accounts together: the bytes of distinct chunks
        self._index = index
        self._free = free

    def keep(self, owner: object, entries: Sequence[Entry]) -> Hold:
        hold = Hold(owner, Strength.KEEP, entries, stop=len(entries))
        alone = {hold: None}
        for entry in entries:
            holds = entry.holds
            if holds is None:
                entry.holds = alone
                if (entry.ram and not entry.ram_children) or (
                    entry.disk and not entry.disk_children
                ):
                    self._unrank(entry)
            elif len(holds) == 1:
                entry.holds = holds | alone
            else:
                holds[hold] = None
        return hold

    def reserve(self, owner: object, chunk: Chunk) -> Hold:
        hold = Hold(owner, Strength.RESERVE, (chunk.entry,), (chunk.bit,))
        self.extend(hold, 1)
        return hold

    def pin(self, owner: object, chunk: Chunk, slot: Slot) -> Hold:
        hold = Hold(owner, Strength.PIN, (chunk.entry,), (chunk.bit,), slot=slot)
        self.extend(hold, 1)
        slot.pins += 1
        self.pins += 1
        return hold

    def release(self, hold: Hold) -> None:
        if hold.strength is Strength.KEEP:
            self._let_go(hold)
        else:
            self.shrink(hold, hold.start, hold.start)
        if hold.slot is not None:
            self._unpin(hold.slot)
        hold.owner = None

    # A reservation for a whole prefetch covers as much of it as its account can pay for.

    def extend(self, hold: Hold, stop: int, allowance: float = math.inf) -> None:
        """Reserve the entries up to `stop`, but end before one that would pass the allowance."""
        account, entries, masks = hold.account, hold.entries, hold.masks
        claimed, spent = -1, 0
        reserved_parent = None
        for step in range(hold.stop, stop):
            entry, mask = entries[step], masks[step]
            if mask != claimed:
                claimed, claim = mask, Claim(account, mask)
                alone = {claim: 1}
            claims = entry.reserved
            if account is not None:
                cost = entry.table.sizes[mask if claims is None else _unpaid(claims, mask)]
                if spent + cost > allowance and cost:
                    stop = step
                    break
                spent += cost
            if claims is None:
                entry.reserved = alone
                if entry.holds is None:
                    self._unrank(entry)
            else:
                if len(claims) == 1:
                    claims = entry.reserved = claims.copy()
                claims[claim] = claims.get(claim, 0) + 1
            parent = entry.parent
            if parent is not reserved_parent and parent is not None and parent.ram:
                self._index.last_resort.note(parent)
            reserved_parent = None if entry.ram & ~mask else entry
        hold.stop = stop
        if account is not None:
            account.charged += spent
            self.charged += spent

    def next_cost(self, hold: Hold) -> int:
        entry, mask = hold.entries[hold.stop], hold.masks[hold.stop]
        return entry.table.sizes[_unpaid(entry.reserved or {}, mask)]

    def shrink(self, hold: Hold, start: int, stop: int) -> None:
        """Keep only this range, which may be an empty one beyond the present one."""
        if stop < hold.stop:
            self._unreserve(hold, max(stop, hold.start), hold.stop)
        if start > hold.start:
            self._unreserve(hold, hold.start, min(start, hold.stop))
        hold.start, hold.stop = start, stop

    def _unreserve(self, hold: Hold, start: int, stop: int) -> None:
        entries, masks = hold.entries, hold.masks
        refund = 0
        alone = None  # the table of the entries that only this hold has
        noted_parent = None  # of the entry before, if a note covers its run
        for step in reversed(range(start, stop)):
            entry = entries[step]
            claims = entry.reserved
            if claims is not alone:
                assert claims is not None
                if len(claims) > 1 or 1 not in claims.values():
                    self._drop_one_claim(entry, claims, Claim(hold.account, masks[step]))
                    continue
                alone = claims
            entry.reserved = None
            refund += entry.table.sizes[masks[step]]
            if entry.holds is None:
                self._rank_or_prune(entry)
            if entry.ram:
                if entry is not noted_parent:
                    self._index.last_resort.note(entry)
                noted_parent = entry.parent
        if hold.account is not None:
            hold.account.charged -= refund
            self.charged -= refund

    def _drop_one_claim(self, entry: Entry, claims: dict[Claim, int], claim: Claim) -> None:
        """The entry has others. If one of those wants these chunks too, it pays from now on."""
        claims[claim] -= 1
        if claims[claim]:
            return
        account, covered, paid, is_shared = claim.account, 0, 0, False
        for other, count in claims.items():
            if count:
                covered |= other.mask
                if other.account is not None:
                    paid |= other.mask
                    is_shared |= other.account is not account
        if account is not None and is_shared:
            self._charge(entry, claims, -1)
            del claims[claim]
            self._charge(entry, claims, 1)
        else:
            del claims[claim]
            if account is not None:
                refund = entry.table.sizes[claim.mask & ~paid]
                account.charged -= refund
                self.charged -= refund
        if entry.ram & claim.mask & ~covered:
            self._index.last_resort.note(entry)

    def _charge(self, entry: Entry, claims: dict[Claim, int], sign: int) -> None:
        paid = 0
        for claim in claims:
            if claim.account is not None:
                cost = sign * entry.table.sizes[claim.mask & ~paid]
                claim.account.charged += cost
                self.charged += cost
                paid |= claim.mask

    def _let_go(self, hold: Hold) -> None:
        for entry in reversed(hold.entries):
            holds = entry.holds
            if holds is None or hold not in holds:
                continue  # it is listed twice
            if len(holds) > 1:
                del holds[hold]
                continue
            entry.holds = None
            if entry.ram:
                if entry.ram_children and (entry.disk_children or not entry.disk):
                    continue
            elif entry.disk and entry.disk_children:
                continue
            self._rank_or_prune(entry)  # it is a tail, or is empty

    def _unrank(self, entry: Entry) -> None:
        """It has just become held."""
        index = self._index
        index.disk.unrank(entry)
        if entry.ram and not entry.ram_children:
            index.ram.unrank(entry)
            index.last_resort.note(entry)

    def _rank_or_prune(self, entry: Entry) -> None:
        """It may just have ceased to be held."""
        index = self._index
        if not (entry.ram or entry.disk):
            index.prune(entry)
            return
        index.disk.rank(entry)
        if entry.ram and not entry.ram_children:
            index.ram.rank(entry)
            index.last_resort.note(entry)

    def _unpin(self, slot: Slot) -> None:
        slot.pins -= 1
        self.pins -= 1
        if not slot.pins and slot.state is not SlotState.READY:
            self._free(slot)


def reservation(
    owner: object, entries: Sequence[Entry], masks: Sequence[int], account: Account
) -> Hold:
    """A hold that is empty until it is extended."""
    return Hold(owner, Strength.RESERVE, entries, masks, account)


def _unpaid(claims: dict[Claim, int], mask: int) -> int:
    for claim in claims:
        if claim.account is not None:
            mask &= ~claim.mask
    return mask
