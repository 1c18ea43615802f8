"""The device and precision that backbones run in."""

import ctypes
import gc
import platform
from dataclasses import dataclass

import torch

from tta_bench.models.names import Precision as Precision

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@dataclass(frozen=True)
class DeviceConfig:
    """Backbones compute in `dtype`. Features, heads and optimizers are always float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @classmethod
    def select_device(cls, precision: Precision = "auto", device: torch.device | str | None = None) -> DeviceConfig:
        """Resolve `precision` for `device`, which is by default a CUDA GPU if there is one, and else the CPU.

        Apple's MPS device is replaced by the CPU: it has no float64, which some algorithms need.
        """
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "mps":
            device = torch.device("cpu")
        if precision == "auto":
            precision = "bfloat16" if _has_native_bfloat16(device) else "float32"
        return cls(device, getattr(torch, precision))

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities()["cpu_name"]).strip() or platform.machine()

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def configure_process() -> None:
    """Apply process-wide settings for speed and determinism. Call it only in a process that the suite started."""
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    if _GLIBC:
        # By default every activation goes back to the kernel when freed, and is faulted in again on the next batch.
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_memory() -> None:
    """Return the allocators' cached memory to the system, so that other workers can use it."""
    gc.collect()
    torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
