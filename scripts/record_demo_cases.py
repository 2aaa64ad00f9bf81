"""Records the demo's cases that need an accelerator, for the machines that have none. Run it on the simulator:

PATH=$(scripts/environment cuda):$PATH tests/devsim/run cuda python scripts/record_demo_cases.py
"""

import json
import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

from rankprof.demo.cases import CASES
from rankprof.demo.show_case import RECORDED, run_case
from rankprof.schema import RECORD_PATTERN


def portable(text: str, name: str, root: str) -> str:
    """Without this machine's name and folders. No time or size is changed."""
    header = json.loads(text.partition("\n")[0])
    text = text.replace(f'"host":"{header["host"]}"', '"host":"simulator"')
    text = text.replace(header["run_id"], f"simulated-{name}").replace(root, "rankprof-runs")
    text = re.sub(r'"[^"]*/(site-packages/|(?=rankprof/))', '"/site-packages/', text)
    return text.replace(sysconfig.get_path("stdlib"), "/python3")


def main() -> None:
    if "DEVSIM_LIBRARY" not in os.environ:
        sys.exit(__doc__)
    RECORDED.mkdir(exist_ok=True)
    for name in (name for name, case in CASES.items() if case.needs_accelerators):
        with tempfile.TemporaryDirectory() as root:
            if (folder := run_case(name, Path(root))) is None:
                sys.exit(1)
            for path in folder.glob(RECORD_PATTERN):
                (RECORDED / f"{name}.{path.name}").write_text(portable(path.read_text(), name, root))


if __name__ == "__main__":
    main()
