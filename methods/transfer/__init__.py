"""Methods that put a classifier on a pre-trained backbone."""
