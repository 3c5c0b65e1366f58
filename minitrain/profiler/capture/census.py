"""Find tensors and tell what they are for, by the address of their storage. Holds none of them."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain.engine.nested import tensors_in
from minitrain.engine.optimizers import weights_of
from minitrain.engine.sharding import is_shard, is_sharded
from minitrain.engine.wrappers import module_names
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.run.records import Block, lineage

_PLAIN = (Tensor, nn.Parameter)
_OTHER_WEIGHT = "parameter of another model"  # stands for the op, which is unknown
_WORTH_A_SEARCH = 0.01  # share of live bytes that pays for a walk over every Python object


class Label(NamedTuple):
    category: str
    module: str | None
    shape: list[int] | None  # None if the tensor shows only a part of its storage
    dtype: str


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def gradient_of(weight: Tensor) -> Tensor | None:
    """An update outside `no_grad` gives a weight a history, and torch warns if that is asked."""
    return weight.grad if weight.is_leaf or weight.retains_grad else None


def _parts(tensor: Any) -> Iterable[Tensor]:
    """The plain tensors that hold a tensor's memory: a shard, or a sparse tensor's arrays."""
    if type(tensor) not in _PLAIN:
        if nn.parameter.is_lazy(tensor):
            return ()
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [part for item in inner if isinstance(item, Tensor) for part in _parts(item)]
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def compressed_bytes(objects: list[Any], device: torch.device) -> int:
    """Of the sparse tensors whose arrays outlive them while they have a weak reference."""
    layouts = (torch.sparse_csr, torch.sparse_bsr, torch.sparse_csc, torch.sparse_bsc)
    found = (own for own in objects if type(own) in _PLAIN and own.layout in layouts)
    return sum(part.nbytes for own in found if own.device == device for part in _parts(own))


def _storage_bytes(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().nbytes() if type(tensor) in _PLAIN else 0
    except RuntimeError:  # it is sparse, or one of functorch's wrappers
        return 0


class Census:
    def __init__(
        self, meter: Meter, model: nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.meter = meter
        self._model = weakref.ref(model)
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._foreign = self._optimizers.copy()
        self.optimized = set(map(id, weights_of(optimizer)))  # by any optimizer, even a past one
        if optimizer is not None:
            self._optimizers[id(optimizer)] = optimizer
        self._shards: dict[int, str | None] = {}  # the module of each, by id
        self._look_at_model()
        self._storages: dict[int, tuple[weakref.ref[Any], Block]] = {}
        self.other_weights: set[int] = set()  # those of them that are parameters, as a teacher's
        self._ownerless: dict[tuple[int, int], Block] = {}  # by address and size

    @property
    def model(self) -> nn.Module:
        model = self._model()
        return nn.Module() if model is None else model

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return self._optimizer() if self._optimizer else None

    def _look_at_model(self) -> None:
        self.names = weakref.WeakKeyDictionary(module_names(self.model))
        parameters = list(self.parameters())
        self._weights = {id(parameter) for parameter, _ in parameters}
        # Not those of tensor parallelism, beside which a plain weight is no gathered copy.
        under_fsdp = any(map(is_sharded, self.names))
        self._shards = {id(p): name for p, name in parameters if under_fsdp and is_shard(p)}

    def follows(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it trains these weights, as a second one or a replacement does."""
        if id(optimizer) in self._optimizers:
            return True
        if id(optimizer) in self._foreign:
            return False
        own = set(map(id, weights_of(optimizer)))
        self.optimized |= own
        if self._weights.isdisjoint(own):
            self._look_at_model()  # it may have new layers
        kind = self._foreign if self._weights.isdisjoint(own) else self._optimizers
        kind[id(optimizer)] = optimizer
        return kind is self._optimizers

    def adopt(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Make sure that the meter counts a tensor. Yields its parts and their addresses."""
        try:
            for part in _parts(tensor):
                if address := self.meter.address(part):
                    self.meter.adopt(address, part.untyped_storage())
                    yield address, part
        except (RuntimeError, AttributeError):
            return  # no storage to ask for: functorch's wrappers, or a tensor half built

    def count(self, tensor: Tensor) -> None:
        try:
            if type(tensor) is Tensor and self.meter.counts(tensor):
                return
        except RuntimeError:  # it has no data of its own to point to, but may have parts
            pass
        for _ in self.adopt(tensor):
            pass

    def label(self, owned: Iterable[tuple[Tensor, str, str | None]]) -> dict[int, Label]:
        """Labels for (tensor, category, module) triples. The first claim to a storage wins."""
        labels: dict[int, Label] = {}
        for tensor, category, module in owned:
            for address, part in self.adopt(tensor):
                whole = not part.is_nested and part.nbytes == part.untyped_storage().nbytes()
                first = labels.get(address)
                if first is None or (whole and first.shape is None and first.category == category):
                    shape = list(part.shape) if whole else None
                    labels[address] = Label(category, module, shape, dtype_name(part.dtype))
                elif first.shape is None and first.module and module is not None:
                    # One flat buffer for several modules belongs to their common parent.
                    shared = max({*lineage(first.module)} & {*lineage(module)}, key=len)
                    labels[address] = first._replace(module=shared)
        return labels

    def parameters(self) -> Iterator[tuple[Tensor, str | None]]:
        """The model's parameters and the optimizer's, each once, with its module."""
        seen = set()
        for module, name in self.names.items():
            for parameter in module._parameters.values():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield parameter, name
        # A shard is out of its module while FSDP has put the whole weight there.
        others = (p for p in weights_of(self.optimizer) if id(p) not in seen)
        yield from ((p, self._shards.get(id(p))) for p in others)

    def _is_gathered(self, parameter: Tensor) -> bool:
        return bool(self._shards) and not is_shard(parameter)

    def gathered_bytes(self) -> int:
        """Of the whole weights that FSDP has in the model now."""
        weights = self.parameters() if self._shards else ()
        return sum(_storage_bytes(own) for own, _ in weights if self._is_gathered(own))

    def gradients(self, of: Iterable[tuple[Tensor, str | None]] | None = None) -> dict[int, Label]:
        return self.label(
            (gradient, "gradients", module)
            for parameter, module in (self.parameters() if of is None else of)
            if (gradient := gradient_of(parameter)) is not None
        )

    def roles(self) -> dict[int, Label]:
        """Parameters, buffers, gradients and optimizer state, as they are now."""
        self._look_at_model()
        return self.gradients() | self.label(self._persistent())

    def _persistent(self) -> Iterator[tuple[Tensor, str, str | None]]:
        parameters = list(self.parameters())
        for parameter, module in parameters:
            gathered = self._is_gathered(parameter)
            yield parameter, "fsdp_gathered" if gathered else "parameters", module
        for owner, name in self.names.items():
            yield from ((b, "buffers", name) for b in owner._buffers.values() if b is not None)
        modules = {id(parameter): module for parameter, module in parameters}
        for key, state in (item for own in self.optimizer_states() for item in own.items()):
            for tensor in tensors_in(state, in_objects=True):
                yield tensor, "optimizer_state", modules.get(id(key))

    def optimizer_states(self) -> list[dict[Any, Any]]:
        """Each by parameter. ZeroRedundancyOptimizer keeps a rank's share in an inner optimizer."""
        return [
            getattr(own, "state", None) or getattr(getattr(own, "optim", None), "state", {})
            for own in self._optimizers.values()
        ]

    def search(self, among: list[Any] | None = None) -> dict[int, list[Tensor]]:
        """The tensors that Python can reach, by address. The meter counts them from now on."""
        among = instances_of(Tensor) if among is None else among
        tensors = [item for item in among if issubclass(type(item), Tensor)]
        # A gradient has no Python object until someone asks for it.
        gradients = [gradient_of(t) for t in tensors if type(t) is nn.Parameter]
        tensors += [gradient for gradient in gradients if gradient is not None]
        found: dict[int, list[Tensor]] = {}
        # Slices of a NumPy array are storages too. They add nothing once the whole is known.
        for tensor in sorted(tensors, key=_storage_bytes, reverse=True):
            for address, part in self.adopt(tensor):
                found.setdefault(address, []).append(part)
        return found

    def identify(self, blocks: dict[int, Block], total_bytes: int) -> dict[int, Block]:
        """Find the tensors in `blocks`, add their shapes, and remember them for later traces."""
        missing, result = dict(blocks), dict(blocks)
        for young in (True, False):
            worthwhile = 0 if young else _WORTH_A_SEARCH * total_bytes
            if sum(block.bytes for block in missing.values()) <= worthwhile:
                return result
            found = self.search(instances_of(Tensor, young=young))
            for address in missing.keys() & found.keys():
                block = missing.pop(address)
                label = self.label((tensor, "", None) for tensor in found[address])[address]
                block = block._replace(shape=label.shape or block.shape, dtype=label.dtype)
                self.other_weights.discard(address)
                if any(isinstance(own, nn.Parameter) for own in found[address]):
                    self.other_weights.add(address)
                    block = block._replace(op=block.op or _OTHER_WEIGHT)
                result[address] = block
                self._storages[address] = weakref.ref(found[address][0].untyped_storage()), block
        self._ownerless |= {
            (address, block.bytes): Block(0, None, block.bytes, "retained")
            for address, block in missing.items()
            if (address, block.bytes) not in self._ownerless
        }
        return result

    def remember_ownerless(self, address: int, block: Block) -> None:
        """Name a lasting block that belongs to no Python tensor, such as a DDP bucket."""
        self._ownerless[address, block.bytes] = block._replace(start=0)

    def describe(self, sizes: dict[int, int], roles: dict[int, Label]) -> dict[int, Block]:
        """A block, by address, for each of the live `sizes`."""
        self._storages = {a: entry for a, entry in self._storages.items() if entry[0]() is not None}
        self.other_weights &= self._storages.keys()
        self._ownerless = {k: b for k, b in self._ownerless.items() if sizes.get(k[0]) == k[1]}
        blocks, unknown = {}, {}
        for address, size in sizes.items():
            if address in roles:
                category, module, shape, dtype = roles[address]
                blocks[address] = Block(0, None, size, category, module, shape=shape, dtype=dtype)
            elif address in self._storages:
                earlier = self._storages[address][1]
                blocks[address] = earlier._replace(start=0, bytes=size, category="retained")
            elif (address, size) in self._ownerless:
                blocks[address] = self._ownerless[address, size]
            else:
                unknown[address] = Block(0, None, size, "retained")
        return blocks | self.identify(unknown, sum(sizes.values()))
