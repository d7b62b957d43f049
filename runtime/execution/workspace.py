"""The memory and the prepared launches that one call at a time may use."""

from transroad.runtime.devices.base import Device, Kernel
from transroad.runtime.devices.streams import Launch
from transroad.support.utils.bounded_cache import BoundedCache

LAUNCHES_KEPT = 1024


class Workspace:
    def __init__(self, device: Device):
        self.device = device
        self.arena = self.scratch = self._nothing = device.allocate(0)
        self._launches: BoundedCache[tuple[object, ...], Launch] = BoundedCache(LAUNCHES_KEPT)

    def launch(self, kernel: Kernel, *sizes: int) -> Launch:
        """Kept across shapes: when a cache grows, most kernels' sizes stay as they were."""
        if (key := (kernel, *sizes)) not in self._launches:
            named = {f"s{position}": size for position, size in enumerate(sizes)}
            self._launches[key] = self.device.bind(kernel, named)
        return self._launches[key]

    def release(self) -> None:
        self.arena = self.scratch = self._nothing  # a finalizer calls this, so it allocates nothing
