"""The options with which XLA compiles each kind of program."""

import platform
from typing import Any

import jax

from a3jax.transforms.speed.precision import cuda_capability

_COMMON: dict[str, Any] = {
    # Whole programs already compile side by side.
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_backend_optimization_level": 2,
}
if platform.machine() == "x86_64":
    # YNNPACK keeps the convolutions. Its matrix products have half to two thirds of Eigen's speed.
    _COMMON["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    _COMMON["xla_cpu_prefer_vector_width"] = 512  # where the CPU has it
# Where XLA still has it, this compiles small programs in half the time, and they run no slower.
_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

ON_CPU: dict[str, dict[str, Any]] = {
    # With its barriers removed, XLA computes a residual network's sums again for each layer that reads them.
    "model": _COMMON | {"xla_disable_hlo_passes": "cse_barrier_expander"},
    "kernel": _COMMON | _OLDER_GENERATOR,
    # This program runs once.
    "weights": _COMMON | _OLDER_GENERATOR | {"xla_backend_optimization_level": 0},
}

# Compiling and tuning Triton's kernels takes most of a transformer's start, and cuBLAS is as fast.
_CUDA: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# This level times cuDNN's kernels without comparing their results, so it is not for the verdict.
# Level 0 would pick kernels that are hundreds of times slower.
_CUDA_SEARCH = _CUDA | {"xla_gpu_autotune_level": 1}


def options_for(device: Any, role: str | None) -> dict[str, Any]:
    """XLA's options for a program. `role` is a key of `ON_CPU` in the search, and None for the verdict.

    The verdict on a CPU gets XLA's defaults, as everything does on a TPU.
    """
    if cuda_capability(device):
        return _CUDA_SEARCH if role else _CUDA
    if device.platform != "cpu" or not role:
        return {}
    # A user's wish for quick compilation takes precedence.
    quick = jax.config.values["jax_disable_most_optimizations"]
    return ON_CPU[role] | ({"xla_backend_optimization_level": 0} if quick else {})
