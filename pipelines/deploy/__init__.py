"""From a few labelled images to a classifier that can be saved, exported and served."""
