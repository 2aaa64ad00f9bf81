"""Installs the top-level stages as subpackages of rankprof. The metadata is in pyproject.toml."""

from setuptools import setup

STAGES = ["hooks", "analysis", "exporters"]

setup(
    packages=["rankprof", "rankprof.demo", "rankprof.hooks.devices", *(f"rankprof.{stage}" for stage in STAGES)],
    package_dir={"rankprof": "rankprof", **{f"rankprof.{stage}": stage for stage in STAGES}},
    package_data={"rankprof": ["py.typed"]},
)
