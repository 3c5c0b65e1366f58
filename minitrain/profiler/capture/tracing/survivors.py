"""The blocks that a traced step made and left alive, apart from its weights and their state."""

from collections.abc import Callable

from minitrain.profiler.capture.census import Census, Label
from minitrain.profiler.run.records import Block

LOOSE = ("inputs", "activations", "temporaries", "retained", "buffers")  # a step may add to these


def survivors_of(census: Census, blocks: list[Block], live: dict[int, int]) -> dict[int, Block]:
    """By address. `live` has indexes into `blocks`, which gain what a search shows of them."""
    lasting = {address: blocks[index] for address, index in live.items()}
    survivors = _let_go_of(lasting, "gradients", census.gradients)
    survivors |= _let_go_of(lasting, "parameters", census.roles)
    for address, index in live.items():
        block = blocks[index]
        if block.category == "ddp_buckets":
            census.remember_ownerless(address, block)
        elif block.start and block.category in (*LOOSE, "unattributed"):
            survivors[address] = block
    # A block is called a workspace only if a search of every object finds no tensor in it.
    suspected = any(block.category == "unattributed" for block in survivors.values())
    total = 0 if suspected else sum(blocks[index].bytes for index in live.values())
    survivors = census.identify(survivors, total)
    for address, block in list(survivors.items()):
        if block.category == "unattributed" and block.dtype is None:
            # It serves every layer, so it is not charged to the one that came first.
            block = Block(block.start, None, block.bytes, block.category, op="cuBLAS workspace")
            census.remember_ownerless(address, block)
            del survivors[address]
        elif block.category == "unattributed":  # a tensor after all: a product that was kept
            block = survivors[address] = block._replace(category="retained")
        blocks[live[address]] = block
    return survivors


def _let_go_of(
    live: dict[int, Block], category: str, owned: Callable[[], dict[int, Label]]
) -> dict[int, Block]:
    """The step's gradients, or data, of weights that have let go of one which is still alive.

    What they let go of may be the previous step's, so this step's stands for it.
    """
    alike = {address: block for address, block in live.items() if block.category == category}
    made = {address: block for address, block in alike.items() if block.start}
    dropped = alike.keys() - owned().keys() if made else ()
    # Data that came and went within the step, as an average that is swapped in, is only itself.
    old = (alike[a] for a in dropped if category == "gradients" or a not in made)
    owners = {(block.module, block.bytes) for block in old}
    return {a: b for a, b in made.items() if a in dropped or (b.module, b.bytes) in owners}
