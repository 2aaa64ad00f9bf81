"""One file for each kind of finding, with its data, its finder and its words. `resolver.py` chooses among them."""
