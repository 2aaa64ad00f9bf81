"""`rankprof demo`: a small causal transformer, trained with ring attention."""
