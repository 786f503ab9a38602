"""Where a fit or a model runs, and in what precision."""

import torch

from spirula.errors import SpirulaError
from spirula.training.options import Precision


def choose_device(name: str) -> torch.device:
    """The device of this name, if it works here. "auto" is CUDA, or else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).startswith("mps"):
        raise SpirulaError(
            "Apple's GPU (mps) has no float64, which slow poles, the data's scalings and the "
            "optimiser need. Use cpu."
        )
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SpirulaError(f"There is no device {name!r} here. Try cpu or auto.") from error
    return device


def mixed_precision(device: torch.device, precision: Precision) -> torch.autocast:
    """A block in which products are taken in bfloat16, if that is asked for or is faster."""
    is_on = precision == "bfloat16" or (precision == "auto" and _has_bfloat16(device))
    return torch.autocast(device.type, torch.bfloat16, enabled=is_on)


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it. Elsewhere torch emulates it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
