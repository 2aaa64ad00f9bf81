"""Works out FLOPs: it counts the operators of a few iterations, and scales those counts to the rest."""
