"""Making the shipped weights. Needs the `train` extra."""
