"""One file for each output format. They format figures, and work none out."""
