"""The types of the commands' `--json`. mypy holds the builders to them, and the schemas and the manual come from them.

After a change here, run `scripts/json_reference.py`. msgspec reads the annotations, so they are written for Python 3.9.
"""
