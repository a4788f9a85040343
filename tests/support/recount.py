"""Counts anew, the slow way, all that the cache keeps as running totals."""

from collections import Counter

from kvtier.core.index.entry import SlotState
from kvtier.core.index.shards import bits


def size_of(entry, mask):
    return sum(entry.table.shard(bit).size for bit in bits(mask))


def recount(cache):
    entries = list(cache.storage.index)
    recount_index(cache.storage.index, entries)
    recount_holds(cache, entries)
    recount_backlog(cache.planner)
    assert all(entry.ram for entry in cache.storage.ram.devices._duplicates)


def recount_index(index, entries):
    children = {entry: set() for entry in entries}
    for entry in entries:
        if entry.parent is not None:
            children[entry.parent].add(entry)
    for entry in entries:
        reached = {entry.child, entry.windows, *(entry.branches or ())} - {None}
        assert reached == children[entry]
        assert entry.ram_children == sum(1 for child in reached if child.ram)
        assert entry.disk_children == sum(1 for child in reached if child.disk)
        assert (len(entry.slots), len(entry.files)) == (
            entry.ram.bit_count(),
            entry.disk.bit_count(),
        )
    for forest in (index.ram, index.disk):
        assert forest.used == sum(size_of(entry, forest.mask(entry)) for entry in entries)
        assert forest.chunks == sum(forest.mask(entry).bit_count() for entry in entries)
        tails = [entry for entry in entries if forest.is_tail(entry) and not entry.is_held]
        assert Counter(forest.ranking) == Counter(tails), "a wrong ranking"
        used = Counter()
        for entry in entries:
            used[entry.tenant] += forest.cost(entry, forest.mask(entry))
        usages = forest.shares.usages
        assert {tenant: usage.used for tenant, usage in usages.items()} == +used, "a wrong usage"
        ranked = [(tenant, tail) for tenant, usage in usages.items() for tail in usage.ranking]
        assert Counter(ranked) == Counter((tail.tenant, tail) for tail in tails), "a wrong ranking"
    # Evicting goes from child to parent, so each idle chunk must lie above a ranked or noted one.
    notes = index.last_resort
    reached = set()
    for entry in (*index.ram.ranking, *notes.on_disk, *notes.tails, *notes.inner):
        while entry is not None and entry.idle and entry not in reached:
            reached.add(entry)
            entry = entry.parent
    assert reached == {entry for entry in entries if entry.idle}, "room that cannot be found"


def recount_holds(cache, entries):
    storage = cache.storage
    jobs = [job for worker in workers_of(cache, entries) for job in worker.jobs.values()]
    pins = [pin for job in jobs for pin in job.unreleased if pin]
    for tier in storage.lower:
        for op in (*tier.running, *tier.overdue):
            pins += [op.pin] if hasattr(op, "pin") else getattr(op, "pins", [])
    queued = [hold for tier in storage.lower for hold in tier.queue._reserved.values()]
    plans = plans_of(cache, entries, jobs)
    claims, paid = Counter(), Counter()
    for hold in (*pins, *queued, *(plan.hold for plan in plans)):
        for step in range(hold.start, hold.stop):
            claims[hold.entries[step], hold.account, hold.masks[step]] += 1
            if hold.account is not None:
                paid[hold.entries[step]] |= hold.masks[step]
    counted = {
        (entry, claim.account, claim.mask): count
        for entry in entries
        for claim, count in (entry.reserved or {}).items()
    }
    assert counted == claims, "a wrong count of reservations"
    distinct = sum(size_of(entry, mask) for entry, mask in paid.items())
    shares = cache.planner.budget.shares.values()
    assert storage.holds.charged == distinct, "a chunk is not charged once"
    assert sum(share.account.charged for share in shares) == distinct
    assert sum(share.plans for share in shares) == len(plans)
    assert storage.holds.pins == len(pins)
    ready = {slot for entry in entries for slot in entry.slots}
    assert all(slot.state is SlotState.READY for slot in ready)
    assert set(storage.ram.allocator.slots.values()) == ready | {pin.slot for pin in pins}
    wanted = Counter(entry for plan in plans for entry in plan.cold)
    assert {e: unread.plans for e, unread in cache.planner.backlog.entries.items()} == wanted


def recount_backlog(planner):
    backlog, by_payer = planner.backlog, Counter()
    for entry, unread in backlog.entries.items():
        assert not unread.mask & entry.ram
        by_payer[unread.payer] += size_of(entry, unread.mask)
    assert backlog.bytes == by_payer.total(), "a wrong backlog"
    assert backlog.unowned == by_payer.pop(None, 0)
    assert {plan: plan.unread for plan in backlog.payers} == +by_payer


def owners_of(entries):
    return {hold.owner for entry in entries for hold in entry.holds or ()}


def workers_of(cache, entries):
    """Also those that have gone, and whose jobs are being ended."""
    return {*cache.workers.values(), *(o for o in owners_of(entries) if hasattr(o, "jobs"))}


def plans_of(cache, entries, jobs):
    owners = (*owners_of(entries), *jobs, *filter(None, [cache.promotion.running]))
    return {owner.plan for owner in owners if getattr(owner, "plan", None)}
