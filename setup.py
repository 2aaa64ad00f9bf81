"""Installs the top-level stages as subpackages of rankprof, and the start-up file. The rest is in pyproject.toml."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

STAGES = ["hooks", "analysis", "exporters"]
SUBPACKAGES = [
    *STAGES,
    "demo",
    "doctor",
    "sweep",
    "exporters.page",
    "commands",
    "analysis.replay",
    "analysis.findings",
    "hooks.comms",
    "hooks.devices",
    "hooks.rings",
    "hooks.rings.libraries",
    "hooks.frameworks",
]


class BuildWithStartup(build_py):
    def run(self) -> None:
        super().run()
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file("rankprof.pth", os.path.join(folder, "rankprof.pth"))


setup(
    packages=["rankprof", *(f"rankprof.{name}" for name in SUBPACKAGES)],
    package_dir={"rankprof": "rankprof", **{f"rankprof.{stage}": stage for stage in STAGES}},
    package_data={
        "rankprof": ["py.typed"],
        "rankprof.hooks": ["*.txt"],
        "rankprof.exporters.page": ["*.html", "*.css", "*.js"],
    },
    cmdclass={"build_py": BuildWithStartup},
)
