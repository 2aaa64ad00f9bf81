"""A profiler for distributed PyTorch training. Only the names in `__all__` are public.

Importing this package loads the standard library alone.
"""

from rankprof.api import benchmark, count, iterate, iteration, load, metrics, profile, watch
from rankprof.ring_markers import ring_pass
from rankprof.span_marker import span
from rankprof.version import VERSION

__version__ = VERSION
__all__ = ["benchmark", "count", "iterate", "iteration", "load", "metrics", "profile", "ring_pass", "span", "watch"]
