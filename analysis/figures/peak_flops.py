"""Each device's peak FLOP/s, without sparsity."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rankprof.analysis.readers.record import Record

_DTYPES = {"bf16": 0, "fp16": 0, "tf32": 1, "fp32": 2, "fp8": 3}
# By a pattern in the device's name, of which the first to match counts: TFLOP/s in 16 bits, TF32, FP32 and FP8.
_TFLOPS: dict[str, tuple[float | None, ...]] = {
    # NVIDIA's data sheet for each product. Where it gives a figure only with sparsity, this is half of that.
    "GB200": (2500, 1250, 80, 5000),
    "B200": (2250, 1100, 75, 4500),
    "H[128]00 NVL": (835.5, 417.5, 60, 1670.5),
    "H[18]00 PCIe": (756.5, 378, 51, 1513),
    "G?H[128]00": (989.4, 494.7, 67, 1978.9),
    "A[18]00": (312, 156, 19.5, None),
    "L40S": (362, 183, 91.6, 733),
    "L40": (181, 90.5, 90.5, 362),
    "L4": (121, 60, 30.3, 242),
    "A40": (149.7, 74.8, 37.4, None),
    "A30": (165, 82, 10.3, None),
    "A10": (125, 62.5, 31.2, None),
    "V100-SXM.": (125, 15.7, 15.7, None),
    "V100-PCIE": (112, 14, 14, None),
    "T4": (65, 8.1, 8.1, None),
    # NVIDIA's Ada architecture paper, with FP32 accumulation.
    "RTX 4090$": (165.2, 82.6, 82.6, 330.3),
    # AMD's data sheets.
    "MI3(00|25)X": (1307.4, 653.7, 163.4, 2614.9),
    # Huawei gives no figure for a chip. These are its 24 or 20 cube cores, at 1.8 GHz and 8,192 operations a cycle.
    "Ascend910B2C?": (353.9, None, None, None),
    "Ascend910B3": (294.9, None, None, None),
}


def _one_device(name: str, dtype: str) -> float | None:
    found = next((each for pattern, each in _TFLOPS.items() if re.search(rf"\b{pattern}\b", name)), None)
    return None if found is None or dtype not in _DTYPES or "MIG" in name else found[_DTYPES[dtype]]


def dtype_of(record: Record, phase: str) -> str:
    """That in which the rank did most of its FLOPs."""
    facts = record.phase_facts(phase)
    return str(facts.get("flops_dtype") or facts.get("dtype") or "an unknown dtype")[:30]


def peak_flops_per_s(records: Iterable[Record], phase: str, given_tflops: float | None) -> float | None:
    """Of all the ranks' devices."""
    total = 0.0
    for record in records:
        own = given_tflops or record.header.settings.get("peak_tflops")
        tflops = own or _one_device(record.fact("hardware", str) or "", dtype_of(record, phase))
        if not isinstance(tflops, (int, float)) or tflops <= 0:
            return None
        total += 1e12 * tflops * max(1, len(record.fact("peak_by_device", dict) or ()))
    return total or None
