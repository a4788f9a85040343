"""The one way to keep a chunk: a hold, with a strength and an owner. All counting is here."""

import math
from collections.abc import Callable, Sequence

from kvtier.core.index.entry import Account, Chunk, Claim, Entry, Hold, Slot, SlotState, Strength
from kvtier.core.index.index import Index


class Holds:
    def __init__(self, index: Index, free: Callable[[Slot], None]) -> None:
        self.pins = 0
        self.charged = 0  # to all accounts together: the bytes of distinct chunks
        self._index = index
        self._free = free

    def keep(self, owner: object, entries: Sequence[Entry]) -> Hold:
        hold = Hold(owner, Strength.KEEP, entries, stop=len(entries))
        for entry in entries:
            if entry.holds is not None:
                entry.holds[hold] = None
                continue
            entry.holds = {hold: None}
            if (entry.ram and not entry.ram_children) or (entry.disk and not entry.disk_children):
                self._unrank(entry)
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
        account, claim = hold.account, Claim(hold.account, 0)
        spent, previous = 0, None
        for step in range(hold.stop, stop):
            entry, mask = hold.entries[step], hold.masks[step]
            if mask != claim.mask:
                claim = Claim(account, mask)
            claims = entry.reserved
            cost = entry.table.sizes[mask if claims is None else _unpaid(claims, mask)]
            if cost and spent + cost > allowance:
                break
            spent += cost
            hold.stop = step + 1
            if claims is not None:
                claims[claim] = claims.get(claim, 0) + 1
            else:
                entry.reserved = {claim: 1}
                if entry.holds is None:
                    self._unrank(entry)
            if entry.parent is not previous and entry.parent is not None:
                self._index.last_resort.note(entry.parent)
            previous = entry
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
        claim = Claim(hold.account, 0)
        refund = 0
        noted_parent = None  # of the entry before, if a note covers its run
        for step in reversed(range(start, stop)):
            entry, mask = hold.entries[step], hold.masks[step]
            if mask != claim.mask:
                claim = Claim(hold.account, mask)
            claims = entry.reserved
            assert claims is not None
            claims[claim] -= 1
            if claims[claim]:
                continue
            if len(claims) > 1:
                self._charge(entry, claims, -1)
                del claims[claim]
                self._charge(entry, claims, 1)
                self._index.last_resort.note(entry)
                continue
            entry.reserved = None
            refund += entry.table.sizes[mask]
            parent = entry.parent
            if entry.holds is None:
                self._settle(entry)
            if entry.ram:
                if entry is not noted_parent:
                    self._index.last_resort.note(entry)
                noted_parent = parent
        if hold.account is not None:
            hold.account.charged -= refund
            self.charged -= refund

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
            del holds[hold]
            if holds:
                continue
            entry.holds = None
            has_tail = (entry.ram and not entry.ram_children) or (
                entry.disk and not entry.disk_children
            )
            if has_tail or not (entry.ram or entry.disk):
                self._settle(entry)

    def _unrank(self, entry: Entry) -> None:
        """It has just become held."""
        index = self._index
        index.disk.unrank(entry)
        if entry.ram and not entry.ram_children:
            index.ram.unrank(entry)
            index.last_resort.note(entry)

    def _settle(self, entry: Entry) -> None:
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
