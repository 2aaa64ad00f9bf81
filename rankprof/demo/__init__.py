"""`rankprof demo`: a small causal transformer, trained with ring attention, and a faulty job for each finding."""
