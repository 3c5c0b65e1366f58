"""A device's allocator counters. There is one meter for each device in a process."""

import ctypes
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

import msgspec
import torch

from minitrain.engine.intercept import never_compiled
from minitrain.profiler.capture import native
from minitrain.profiler.capture.clock import now_ns

Event = tuple[int, int, int]  # time in ns, address, size (negative for a free)
_FROZEN_AT_START = 10_000  # objects; Python 3.12 freezes some hundred of its own


@final
class Reading(msgspec.Struct, frozen=True, gc=False):
    live_bytes: int
    peak_bytes: int  # since the previous reading that reset it
    blocks: int
    allocations: int  # ever made
    reserved_bytes: int | None = None


class Meter:
    """A device with no counters: it knows only the storages that it has been shown."""

    def __init__(
        self, device: torch.device, missing: str | None = None, traceable: bool = True
    ) -> None:
        self.device = device
        self.missing = missing  # why there are no counters
        self.traceable = traceable  # whether its allocator reports to torch's profiler
        self.after_freeze = False  # if so, no search finds the tensors that it has not seen made
        self.live_bytes: Callable[[], int] = int  # if it can be, a call that runs no Python code
        self._adopted: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._log: list[Event] | None = None

    def read(self, reset_peak: bool = True) -> Reading | None:
        return None

    def lap(self) -> tuple[int, int] | None:
        """Just the peak and the live bytes of a reading, for the boundaries inside a step."""
        return None

    def address(self, tensor: torch.Tensor) -> int:
        """The key of a plain tensor's storage, or 0 if it takes no memory on this device."""
        storage = tensor.untyped_storage()
        return storage.data_ptr() if storage.device == self.device else 0

    def counts(self, tensor: torch.Tensor) -> bool:
        """A quick look at a dense tensor. True only if there is no need to adopt it."""
        return False

    def padding(self, size: int) -> int:
        """The most by which a block of this size can exceed the storage in it."""
        return 0

    def adopt(self, address: int, storage: torch.UntypedStorage) -> None:
        """Count a storage until it dies, unless it is counted already."""
        size = storage.nbytes()
        if size and self._take(address, size, storage):
            # torch keeps one Python object for as long as the storage itself lives.
            self._adopted[address] = size, weakref.ref(storage, lambda _: self._drop(address))

    def moved(self, old: int, storage: torch.UntypedStorage) -> None:
        """Go on counting a storage whose bytes may have left the address `old`."""
        if storage.device == self.device and (address := storage.data_ptr()) != old:
            if old in self._adopted and self._adopted[old][1]() is storage:
                self._drop(old)
            self.adopt(address, storage)

    def _take(self, address: int, size: int, storage: torch.UntypedStorage) -> bool:
        """Count it if it is new. True if `_drop` must follow its death."""
        if address in self._adopted:
            return False
        if self._log is not None:
            self._log.append((now_ns(), address, size))
        return True

    def _drop(self, address: int) -> None:
        size, _ = self._adopted.pop(address)
        if self._log is not None:
            self._log.append((now_ns(), address, -size))

    def blocks(self) -> dict[int, int]:
        """The size of each live block, by address."""
        return {address: size for address, (size, _) in self._adopted.copy().items()}

    def start_log(self) -> dict[int, int]:
        """Return the live blocks, and from now on log the events that torch's profiler misses."""
        self._log = []
        return self.blocks()

    def stop_log(self) -> list[Event]:
        log, self._log = self._log, None
        return log or []

    def watch(self, limit: int | None, on_refusal: Callable[[int], None] | None) -> None:
        """Refuse to pass `limit`, and report any refused size before the error unwinds."""


class CpuMeter(Meter):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._library = native.cpu_allocator()
        self._library.mt_install()
        self.after_freeze = gc.get_freeze_count() > _FROZEN_AT_START
        counters = (ctypes.c_int64 * 4).in_dll(self._library, "mt_counters")
        self._counters = memoryview(counters).cast("B").cast("q")
        self.live_bytes = functools.partial(self._counters.__getitem__, 0)

    def read(self, reset_peak: bool = True) -> Reading:
        counters = self._counters
        live, peak = counters[0], counters[1]
        if reset_peak:
            counters[1] = live
        return Reading(live, peak if peak > live else live, counters[2], counters[3])

    def lap(self) -> tuple[int, int]:
        counters = self._counters
        live, peak = counters[0], counters[1]
        counters[1] = live
        return peak if peak > live else live, live

    def counts(self, tensor: torch.Tensor) -> bool:
        return self._library.mt_counts(tensor.data_ptr())

    def _take(self, address: int, size: int, storage: torch.UntypedStorage) -> bool:
        return self._library.mt_adopt(storage._cdata, address, size, storage.is_shared())

    def _drop(self, address: int) -> None:
        self._adopted.pop(address, None)
        self._library.mt_disown(address)

    def _rows(self, start_log: bool = False, stop_log: bool = False) -> list[Event]:
        rows = ctypes.POINTER(ctypes.c_int64)()
        length = self._library.mt_rows(start_log, stop_log, ctypes.byref(rows))
        flat = rows[:length]
        return list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))

    def blocks(self) -> dict[int, int]:
        return {address: size for _, address, size in self._rows()}

    def start_log(self) -> dict[int, int]:
        return {address: size for _, address, size in self._rows(start_log=True)}

    def stop_log(self) -> list[Event]:
        return self._rows(stop_log=True)

    def watch(self, limit: int | None, on_refusal: Callable[[int], None] | None) -> None:
        self._callback = native.RefusalCallback(on_refusal or 0)  # must outlive the call
        self._library.mt_watch(limit or 0, self._callback)


def _counters_from_stats(index: int, reset_peak: bool) -> Sequence[int]:
    """The same as cuda_counters.cpp, but torch builds some fifty dicts for each reading."""
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    if reset_peak:
        torch.cuda.reset_peak_memory_stats(index)
    size, count = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
    reserved = stats["reserved_bytes"]["all"]["peak"]
    return size["current"], size["peak"], count["current"], count["allocated"], reserved


class CudaMeter(Meter):
    """Reads the caching allocator, and owns its peak counter while the profiler is on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._on_refusal: Callable[[int], None] | None = None
        self._old_fraction: float | None = None
        self._reserved = 0  # the most in the laps since the previous reading
        torch.cuda.init()
        try:
            self._counters = native.cuda_counters()
            self.live_bytes = native.cuda_live_bytes(device.index)
        except native.Unavailable:  # many CUDA images have no compiler
            self._counters = _counters_from_stats
            self.live_bytes = never_compiled(lambda: self.read(reset_peak=False).live_bytes)
        # It cannot be detached again, which is why a device has one meter for good.
        torch._C._cuda_attach_out_of_memory_observer(self._refused)  # type: ignore[attr-defined]

    def read(self, reset_peak: bool = True) -> Reading:
        live, peak, blocks, allocations, reserved = self._counters(self.device.index, reset_peak)
        reserved = max(self._reserved, reserved)
        if reset_peak:
            self._reserved = 0
        return Reading(live, peak, blocks, allocations, reserved)

    def lap(self) -> tuple[int, int]:
        reading = self.read()
        self._reserved = reading.reserved_bytes or 0
        return reading.peak_bytes, reading.live_bytes

    def padding(self, size: int) -> int:
        # Sizes are rounded to 512 bytes, and a large block is not split to save under 1 MiB.
        return 511 if size <= 2**20 else 2**20 + 511

    def counts(self, tensor: torch.Tensor) -> bool:
        return True  # the allocator has counted since the process began

    def adopt(self, address: int, storage: torch.UntypedStorage) -> None:
        pass

    def blocks(self) -> dict[int, int]:
        return {
            block["address"]: block["size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.device.index
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }

    def watch(self, limit: int | None, on_refusal: Callable[[int], None] | None) -> None:
        self._on_refusal = on_refusal
        if self._old_fraction is not None:
            torch.cuda.set_per_process_memory_fraction(self._old_fraction, self.device)
            self._old_fraction = None
        if limit:
            self._old_fraction = torch.cuda.get_per_process_memory_fraction(self.device)
            total = torch.cuda.mem_get_info(self.device)[1]
            torch.cuda.empty_cache()  # the limit is checked only when the cache has to grow
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), self.device)

    def _refused(self, device: int, size: int, _allowed: int, _free: int) -> None:
        if self._on_refusal is not None and device == self.device.index:
            self._on_refusal(size)


@functools.cache
def meter_for(device: torch.device) -> Meter:
    if device.type == "cuda":
        if (backend := torch.cuda.get_allocator_backend()) == "native":
            return CudaMeter(device)
        way_out = "Use torch's native one, which is the default"
        return Meter(device, f"CUDA's allocator is {backend}. {way_out}", traceable=False)
    if device.type != "cpu":
        return Meter(device, "only the CPU and CUDA have counters")
    try:
        return CpuMeter()
    except native.Unavailable as reason:
        return Meter(device, str(reason))
