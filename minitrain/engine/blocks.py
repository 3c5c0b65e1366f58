"""The blocks that a model is built of: what FSDP shards, and what is worth recomputing."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The callable items of the outermost ModuleLists and Sequentials: a model's layers."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from repeated_blocks(child)


def block_classes(model: nn.Module) -> list[list[str]]:
    """Those of the blocks and, since a block may be a whole stage, those of the ones inside them.

    The blocks are the listed ones or, as in a U-Net, the outermost modules that occur twice.
    """
    uses = Counter(type(module) for module in model.modules() if _is_compound(module))
    outer = _listed(model) or [*_outermost(model, {kind for kind in uses if uses[kind] > 1})]
    outer += [layer for module in model.modules() for layer in _named_layers(module)]
    inner = [own for block in outer for own in _listed(block)]
    return [sorted({type(block).__name__ for block in level}) for level in (outer, inner) if level]


def _is_compound(module: nn.Module) -> bool:
    return bool(module._modules) and not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _listed(module: nn.Module) -> list[nn.Module]:
    return [block for block in repeated_blocks(module) if _is_compound(block)]


def _named_layers(module: nn.Module) -> list[nn.Module]:
    """DenseNet's stages are ModuleDicts with a forward of their own, and one kind of layer."""
    if not isinstance(module, nn.ModuleDict) or type(module).forward is nn.Module.forward:
        return []
    alike = len(module) > 1 and len(set(map(type, module.values()))) == 1
    return [layer for layer in module.values() if alike and _is_compound(layer)]


def _outermost(module: nn.Module, kinds: set[type[nn.Module]]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child) in kinds else _outermost(child, kinds)
