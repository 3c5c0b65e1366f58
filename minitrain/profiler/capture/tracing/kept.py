"""What a traced step left behind, and who holds it."""

import gc
from collections import Counter
from typing import NamedTuple

from torch import Tensor

from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.tracing.holders import Referrers, variable_names
from minitrain.profiler.run.records import Block, Kept

_PROBES = 12  # tensors whose holders are looked up


class _Probe(NamedTuple):
    """What is known of one tensor that outlived the step."""

    address: int
    holder: str | None
    entries: int | None  # set only if the holder has entries from earlier steps too
    bounded: bool
    how: str | None
    graph: bool  # a view may have one too


def find_kept(
    census: Census, survivors: dict[int, Block], freed: list[Block], live: dict[int, Block]
) -> list[Kept]:
    """Group `survivors` by holder, without those that only replace one of `freed`."""
    older = {b.bytes: a for a, b in live.items() if not b.start and b.category == "retained"}
    surplus = Counter(b.bytes for b in survivors.values()) - Counter(b.bytes for b in freed)
    probes, visible = _probe(census, survivors, older) if survivors else ([], set())
    sure = [probe for probe in probes if probe.entries or probe.how == "cycle"]
    others = [p for p in probes if p not in sure and surplus[survivors[p.address].bytes]]
    culprits = sure + others
    # Blocks with no tensor that Python can see are held by the autograd graph of one that it can.
    saved = [b for address, b in survivors.items() if address not in visible and surplus[b.bytes]]
    candidates = (group for group in (sure, others, probes) if any(p.graph for p in group))
    roots = [probe for probe in next(candidates, []) if probe.graph]
    if not any(block.category == "activations" for block in saved):
        roots = [probe for probe in roots if probe.entries]  # NumPy, say, may hold them instead
    root = max(roots, key=lambda probe: survivors[probe.address].start, default=None)
    if saved and root is not None and root not in culprits:
        culprits.append(root)
    kept = []
    for holder in dict.fromkeys(probe.holder for probe in culprits):
        own = [probe for probe in culprits if probe.holder == holder]
        lines = {_line(survivors[probe.address]) for probe in own}
        blocks = [b for address, b in survivors.items() if address in visible and _line(b) in lines]
        first, via = own[0], None
        unsure = bool(sure) and first not in sure
        if root is not None and root in own and saved:
            first, via = root._replace(how="graph"), survivors[root.address].source
            blocks, saved, unsure = blocks + saved, [], False
        kept.append(_kept(blocks, holder, first.entries, first.bounded, first.how, via, unsure))
    if saved:
        kept.append(_kept(saved))
    if state := [b for b in live.values() if b.start and b.category == "optimizer_state"]:
        kept.append(_kept(state, "the optimizer", bounded=True))  # L-BFGS fills a history
    return sorted(kept, key=lambda item: -item.bytes)


def _line(block: Block) -> tuple[str | None, str | None, int]:
    return block.source, block.op, block.bytes


def _kept(
    blocks: list[Block],
    holder: str | None = None,
    entries: int | None = None,
    bounded: bool = False,
    how: str | None = None,
    via: str | None = None,
    unsure: bool = False,
) -> Kept:
    by_source: Counter[str | None] = Counter()
    for block in blocks:
        by_source[block.source] += block.bytes
    source = next((source for source, _ in by_source.most_common() if source), None)
    return Kept(source, by_source.total(), len(blocks), holder, entries, bounded, how, via, unsure)


def _held_by_python(census: Census, addresses: set[int]) -> dict[int, list[Tensor]]:
    """Tensors saved in an autograd graph may have a Python object too, but nothing refers to it."""
    objects = gc.get_objects()  # before the lists below exist
    found = {address: own for address, own in census.search().items() if address in addresses}
    keys = {id(tensor) for tensors in found.values() for tensor in tensors}
    held = keys.intersection(map(id, gc.get_referents(*objects))) | keys & variable_names().keys()
    found = {address: [t for t in own if id(t) in held][:3] for address, own in found.items()}
    return {address: tensors for address, tensors in found.items() if tensors}


def _probe(
    census: Census, survivors: dict[int, Block], older: dict[int, int]
) -> tuple[list[_Probe], set[int]]:
    """`older` has, by size, the address of a block that an earlier step left."""
    found = _held_by_python(census, {*survivors, *older.values()})
    visible = found.keys() & survivors.keys()
    largest = sorted(visible, key=lambda a: (-survivors[a].bytes, survivors[a].start))
    by_line = {_line(survivors[a]): a for a in largest}
    # Each line's last result comes first. Spare probes go to the others: only one may be kept.
    chosen = list(dict.fromkeys([*by_line.values(), *largest]))[:_PROBES]
    keys = {a: [id(tensor) for tensor in found[a]] for a in chosen}
    twins = {a: found[b][0] for a in keys if (b := older.get(survivors[a].bytes, 0)) in found}
    tensors = {id(tensor): tensor for address in keys for tensor in found[address]}
    tensors |= {id(tensor): tensor for tensor in twins.values()}
    twin_keys = {address: id(tensor) for address, tensor in twins.items()}
    del found, twins  # or they would be named as the holders
    referrers = Referrers(tensors)

    def is_old(tensor: Tensor) -> bool:
        return any(address not in survivors for address, _ in census.adopt(tensor))

    probes = []
    for address, own in keys.items():
        holders = {key: referrers.holder(key, is_old) for key in own}
        key = max(holders, key=lambda k: (holders[k].entries or 0, bool(holders[k].name)))
        holder, tensor = holders[key], tensors[key]
        how = "graph" if tensor.grad_fn is not None else None
        # The newest object of a cycle may still have a name, while the one before it has none.
        twin = None if holder.entries else twin_keys.get(address)
        if holder.cycle or (twin is not None and referrers.holder(twin, is_old).cycle):
            how = "cycle"
        elif tensor.nbytes * 2 <= tensor.untyped_storage().nbytes():
            how = "view"
        graph = tensor.grad_fn is not None and how != "cycle"
        probes.append(_Probe(address, holder.name, holder.entries, holder.bounded, how, graph))
    return probes, visible
