"""One file for each kind of finding. Each has the type of its evidence, and `find(case)`, which yields findings."""
