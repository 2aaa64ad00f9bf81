"""Installs the top-level stages as subpackages of rankprof, and the start-up file. The rest is in pyproject.toml."""

import os

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

STAGES = ["hooks", "analysis", "exporters"]
PACKAGES = {
    *find_packages(include=["rankprof", "rankprof.*"]),
    *(f"rankprof.{name}" for name in find_packages(include=[f"{stage}*" for stage in STAGES])),
}


class BuildWithStartup(build_py):
    def run(self) -> None:
        super().run()
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file("rankprof.pth", os.path.join(folder, "rankprof.pth"))


setup(
    packages=sorted(PACKAGES),
    package_dir={"rankprof": "rankprof", **{f"rankprof.{stage}": stage for stage in STAGES}},
    package_data={
        "rankprof": ["py.typed"],
        "rankprof.hooks.core": ["*.txt"],
        "rankprof.demo": ["recorded/**/*"],
        "rankprof.exporters.page": ["**/*"],
    },
    exclude_package_data={"": ["*.pyc"]},
    cmdclass={"build_py": BuildWithStartup},
)
