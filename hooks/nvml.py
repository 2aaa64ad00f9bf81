"""The few readings that we need from NVIDIA's management library, which comes with the driver. It makes no context."""

from __future__ import annotations

import ctypes
from typing import Any

from rankprof.schema import Health

_SM_CLOCK, _GPU_SENSOR = 1, 0
_THROTTLES = {
    0x4: "its power limit",
    0x8: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "its power supply",
}


class Nvml:
    def __init__(self, uuid: str) -> None:
        """Raises `OSError` if the library or the device is not there."""
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._handle = ctypes.c_void_p()
        if self._call("nvmlInit_v2") or self._call(
            "nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(self._handle)
        ):
            raise OSError(f"NVML does not know {uuid}")

    def _call(self, name: str, *arguments: Any) -> int:
        function = getattr(self._library, name, None)
        return -1 if function is None else int(function(*arguments))

    def _get(self, name: str, *arguments: int, kind: Any = ctypes.c_uint) -> int | None:
        value = kind()
        return (
            None
            if self._call(f"nvmlDeviceGet{name}", self._handle, *arguments, ctypes.byref(value))
            else int(value.value)
        )

    def read(self, health: Health) -> Health:
        milliwatts = self._get("PowerUsage")
        reasons = self._get("CurrentClocksThrottleReasons", kind=ctypes.c_ulonglong) or 0
        return health._replace(
            clock_mhz=self._get("ClockInfo", _SM_CLOCK),
            temperature_c=self._get("Temperature", _GPU_SENSOR),
            power_w=None if milliwatts is None else round(milliwatts / 1000),
            throttled_by=tuple(sorted({name for bit, name in _THROTTLES.items() if reasons & bit})),
        )
