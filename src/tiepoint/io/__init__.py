"""Reading images, masks and cameras."""
