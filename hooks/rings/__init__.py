"""Ring passes and their steps: from markers, or from the transfers that a call makes."""
