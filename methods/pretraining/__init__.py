"""Training the backbone on batches of images, before any episode."""
