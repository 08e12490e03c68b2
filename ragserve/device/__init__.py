"""The CPU and CUDA back ends. No other package calls `torch.cuda`."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ragserve.device.base import Device, is_out_of_memory
from ragserve.errors import DeviceError

log = logging.getLogger(__name__)

_INSTALL_CUDA_TORCH = "install torch's CUDA build (see https://pytorch.org/get-started/locally/)"
_LEAST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.


def open_device(name: str, kernels: str = "auto", needs_gpu: bool = False) -> Device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. If `auto` `needs_gpu`, it does not settle for the CPU."""
    try:
        if name != "cpu":
            return _open_gpu(int(name.partition(":")[2] or 0), kernels)
    except DeviceError as error:
        if name != "auto" or needs_gpu:
            raise DeviceError(f"{error}; or, to do without a GPU, set device to cpu") from error
        if torch.cuda.is_available() or _has_nvidia_driver():
            log.warning("running on the CPU: %s", error)
    from ragserve.device.cpu import CpuDevice

    return CpuDevice(kernels=kernels)


def _open_gpu(index: int, kernels: str) -> Device:
    if not torch.cuda.is_available():
        raise DeviceError(_why_no_gpu())
    from ragserve.device.cuda import CudaDevice

    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"there is no cuda:{index}; the GPUs here are cuda:0 to cuda:{count - 1}")
    with explained_if_full():
        return CudaDevice(index, kernels)


@contextmanager
def explained_if_full() -> Iterator[None]:
    """For work at start-up, before there is a plan that could shrink."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceError(
            "the GPU has too little free memory to start; stop the programs that nvidia-smi lists"
        ) from error


def _has_nvidia_driver() -> bool:
    files = "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1"
    return any(Path(file).exists() for file in files) or shutil.which("nvidia-smi") is not None


def _why_no_gpu() -> str:
    if sys.platform == "win32":
        return "on Windows the GPU is used through WSL2; run `wsl --install`, and install ragserve there"
    if torch.version.cuda is None:
        driver = "" if _has_nvidia_driver() else " and NVIDIA's driver"
        return f"torch {torch.__version__} is a CPU-only build; {_INSTALL_CUDA_TORCH}{driver}"
    least = _LEAST_DRIVERS.get(torch.version.cuda.partition(".")[0])
    driver = f"NVIDIA's driver {least} or later" if least else "NVIDIA's newest driver"
    if not _has_nvidia_driver():
        return f"no NVIDIA GPU was found; install {driver} if there is one"
    return (
        f"torch cannot reach the GPU; check CUDA_VISIBLE_DEVICES, and install {driver} for CUDA {torch.version.cuda}, "
        "or a torch built for the CUDA version that nvidia-smi shows"
    )
