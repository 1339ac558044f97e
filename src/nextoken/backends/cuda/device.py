"""Every call that needs a real device: streams, pinned memory and CUDA graphs. The rest only needs tensors."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from nextoken.arrays import Array
from nextoken.errors import CapacityError, OptionError
from nextoken.system import memory

OLDEST = (8, 0)  # the first compute capability with bfloat16 tensor cores


class Device:
    """Work is queued on one stream, in order."""

    def __init__(self) -> None:
        if not torch.version.cuda:
            raise _unusable(f"torch {torch.__version__} is built without CUDA. Install a CUDA build of it")
        if not torch.cuda.is_available():
            raise _unusable("torch finds no NVIDIA device. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.torch_device)
        if torch.cuda.get_device_capability(self.torch_device) < OLDEST:
            raise _unusable(f"{self.name} is older than compute capability 8.0. Choose another device")
        self._work = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]

    @contextmanager
    def working(self, what: str, cure: str) -> Iterator[None]:
        """Everything that touches the device happens in here, whichever thread it is on."""
        try:
            with self._selected(), torch.inference_mode(False):  # a caller's mode would freeze what is made here
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):  # the driver's own
                raise
            error.__traceback__ = None  # its frames hold what was allocated so far
            free = memory.show(self.free_bytes())
            raise CapacityError(f"The GPU has too little memory for {what}: {free} is free. {cure}") from None

    def _selected(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._work)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def send(self, array: Array, target: torch.Tensor | None = None) -> torch.Tensor:
        """Queue a copy to the device. torch keeps the pinned copy from reuse until the device has read it."""
        source = torch.from_numpy(array)
        target = self.empty(source.shape, source.dtype) if target is None else target
        return target.copy_(source.pin_memory(), non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> Array:
        """Wait for the queue, and copy the tensor to the host."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor).numpy()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Record launches without running them. They allocate nothing, and have run before, so nothing compiles."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting another model's graphs meanwhile would spoil the capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")  # `torch.cuda.graph` would also empty every cache
            try:
                launch()
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph.replay


def _unusable(why: str) -> OptionError:
    return OptionError(f"The cuda back end cannot run: {why}, or use backend='cpu'.", "backend")
