"""Many images in one frame: mosaics, panoramas and steadied stacks."""
