"""`rankprof doctor`: checks our figures against independent measurements, on this machine's own devices."""
