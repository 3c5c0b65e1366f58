"""The model and optimizer of a profiler, which must not keep them once the loop has let go."""

import weakref
from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from minitrain.engine.wrappers import module_names


class Subject:
    """Its owner sets `model` to None when it stops recording.

    Until then it is held, since it may be a wrapper that nothing else has, as of a GAN's halves.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self.__setstate__((model, optimizer))

    def __setstate__(self, state: tuple[nn.Module, Optimizer | None]) -> None:
        model, optimizer = state
        self.model: nn.Module | None = model
        self._root = weakref.ref(model)
        self._modules: Mapping[str, nn.Module] = {}
        self.use(optimizer)

    def __getstate__(self) -> tuple[nn.Module, Optimizer | None]:
        if (model := self._root()) is None:
            model = nn.Module()  # in place of the wrapper
            model._modules.update(self._modules)
        return model, self._optimizer()

    def is_of(self, model: nn.Module) -> bool:
        return self._root() is model

    def use(self, optimizer: Optimizer | None) -> None:
        own = _real(optimizer)
        self._optimizer = (lambda: None) if own is None else weakref.ref(own)

    def take(self) -> tuple[nn.Module, Optimizer | None]:
        self.model, optimizer = self.__getstate__()
        names = module_names(self.model)
        self._modules = weakref.WeakValueDictionary({name: own for own, name in names.items()})
        return self.model, optimizer


def _real(optimizer: Optimizer | None) -> Optimizer | None:
    """The one inside a wrapper such as Accelerate's, which never runs Optimizer.__init__."""
    if optimizer is None or hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return optimizer
    inner = (own for own in vars(optimizer).values() if isinstance(own, Optimizer))
    return _real(next(inner, None))
