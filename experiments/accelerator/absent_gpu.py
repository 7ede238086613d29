"""Runs XLA's real GPU compiler on a machine with no GPU, and estimates a compiled program's time on an H100.

The whole pipeline runs, but for its autotuning. Each kernel is then given the longer of its arithmetic and
its memory traffic, at rates that were measured on an H100. A loop's body is not counted.
"""

import collections
import importlib.metadata
import math
import re
from typing import Any

import jax
from jax.experimental import topologies

import a3jax

_DESCRIPTION = """gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  {particulars}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 19 }} runtime_version {{ major: 13 }}
device_description_str: "{name}"
"""
# Each card's full name, and its particulars as XLA writes them.
CARDS = {
    "H100": (
        "NVIDIA H100 80GB HBM3",
        """cuda_compute_capability {major: 9 minor: 0} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_core_limit: 2048 shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85049802752""",
    ),
    "A100": (
        "NVIDIA A100-SXM4-80GB",
        """cuda_compute_capability {major: 8 minor: 0} core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41
        threads_per_core_limit: 2048 shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912
        memory_bandwidth: 2039000000000 l2_cache_size: 41943040 device_memory_size: 84825604096""",
    ),
    "T4": (
        "Tesla T4",
        """cuda_compute_capability {major: 7 minor: 5} core_count: 40 fpus_per_core: 64 clock_rate_ghz: 1.59
        threads_per_core_limit: 1024 shared_memory_per_core: 65536 shared_memory_per_block_optin: 65536
        memory_bandwidth: 320000000000 l2_cache_size: 4194304 device_memory_size: 16106127360""",
    ),
}

_BYTES_PER_SECOND, _LAUNCH_SECONDS = 2.7e12, 2e-6
_FLOPS = {"bf16": 630e12, "f16": 630e12, "tf32": 310e12, "f32": 40e12, "grouped": 25e12}
_LIBRARY_CALLS = {"cudnn$conv": "convolutions", "cublas": "matrix products", "cudnn$fmha": "attention"}
_FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_LIBRARY_CALL = re.compile(rf'custom_call_target="__({"|".join(map(re.escape, _LIBRARY_CALLS))})')

_Array = tuple[str, list[int]]  # the type of its elements, and its shape


def device(card: str) -> Any:
    """Returns a JAX device for this card, which programs can be compiled for but not run on."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any(plugin.name.startswith("xla_cuda") for plugin in plugins):
        raise a3jax.InputError(
            "Compiling for a GPU needs JAX's CUDA plugin, though no GPU. It takes 5 GB, so you may want "
            f'another environment for it: pip install "jax[cuda13]=={jax.__version__}"'
        )
    name, particulars = CARDS[card]
    description = _DESCRIPTION.format(name=name, particulars=particulars)
    return topologies.get_topology_desc(card, "cuda", target_config=description, topology="1x1x1").devices[0]


def milliseconds(hlo: str) -> collections.Counter[str]:
    """The time that a program compiled for an H100 would take there, by kind of kernel."""
    arrays: dict[str, list[_Array]] = {}
    parts: Any = collections.Counter()
    entry = hlo[hlo.index("\nENTRY") :].split("\n}")[0]
    for match in filter(None, map(_INSTRUCTION.match, entry.splitlines())):
        name, result, operation, operands, details = match.groups()
        arrays[name] = [
            (kind, [int(n) for n in sizes.split(",") if n]) for kind, sizes in _ARRAY.findall(result)
        ]
        if operation not in _FREE:
            inputs = [array for operand in re.findall(r"%([\w.-]+)", operands) for array in arrays[operand]]
            call = _LIBRARY_CALL.search(details)
            kind = _LIBRARY_CALLS[call[1]] if call else re.sub(r"[._]\d+$", "", name)
            parts[kind] += 1e3 * _seconds(kind, inputs, arrays[name], details)
    return parts


def _seconds(kind: str, inputs: list[_Array], outputs: list[_Array], details: str) -> float:
    arithmetic = 0.0
    if kind in _LIBRARY_CALLS.values():
        outputs = [array for array in outputs if array[0] not in ("u8", "s8")]  # those are scratch space
        unit = inputs[0][0]
        if "feature_group_count" in details:
            unit = "grouped"
        elif unit == "f32" and "highest" not in details.lower():
            unit = "tf32"
        arithmetic = _flops(kind, inputs, outputs[0][1], details) / _FLOPS.get(unit, _FLOPS["f32"])
    moved = sum(math.prod(shape) * _bytes_of(element) for element, shape in inputs + outputs)
    return max(arithmetic, moved / _BYTES_PER_SECOND) + _LAUNCH_SECONDS


def _bytes_of(element: str) -> int:
    return max(int(re.sub(r"\D", "", element) or 8) // 8, 1)


def _flops(kind: str, inputs: list[_Array], output: list[int], details: str) -> float:
    first, second = inputs[0][1], inputs[1][1]
    if kind == "attention":  # (batch, tokens, heads, width), at about half the rate of a plain product
        return (20 if "Backward" in details else 8) * math.prod(first) * second[1]
    if kind == "matrix products":
        contracted = re.findall(r'"lhs_contracting_dimensions":\[(.*?)\]', details)[0]
        return 2 * math.prod(output) * math.prod(first[int(axis)] for axis in re.findall(r"\d+", contracted))
    features = second[re.findall(r"dim_labels=\w+_(\w+)->", details)[0].index("o")]
    return 2 * math.prod(first if "BackwardInput" in details else output) * math.prod(second) / features
