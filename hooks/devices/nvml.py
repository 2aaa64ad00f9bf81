"""The few readings that we need from NVIDIA's management library, which comes with the driver. It makes no context."""

from __future__ import annotations

import ctypes
from typing import Any

from rankprof.schema import Health

_SM_CLOCK, _GPU_SENSOR = 1, 0
_THROTTLES = {
    0x2: "a clock setting",
    0x4: "its power limit",
    0x8: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "its power supply",
    0x200: "its board's limit",
    0x400: "a reliability limit",
}
# The first field of `nvmlTemperature_v1_t`: the structure's version and size. The sensor and the reading follow it.
_TEMPERATURE_V1 = 1 << 24 | 12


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

    def _temperature_c(self) -> int | None:
        fields = (ctypes.c_int * 3)(_TEMPERATURE_V1, _GPU_SENSOR)
        failed = self._call("nvmlDeviceGetTemperatureV", self._handle, fields)
        return self._get("Temperature", _GPU_SENSOR) if failed else int(fields[2])

    def read(self, health: Health) -> Health:
        """Old drivers have only the second call for the temperature and for the reasons, and CUDA 14 drops those."""
        milliwatts = self._get("PowerUsage")
        answers = (self._get(f"CurrentClocks{word}Reasons", kind=ctypes.c_ulonglong) for word in ("Event", "Throttle"))
        reasons = next((bits for bits in answers if bits is not None), 0)
        return health._replace(
            clock_mhz=self._get("ClockInfo", _SM_CLOCK),
            temperature_c=self._temperature_c(),
            power_w=None if milliwatts is None else round(milliwatts / 1000),
            throttled_by=tuple(sorted({name for bit, name in _THROTTLES.items() if reasons & bit})),
        )
