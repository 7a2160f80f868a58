"""Records and geometry primitives. Imports nothing from the rest of the package."""
