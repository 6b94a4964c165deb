"""What combines with any method: feature transforms and support augmenters."""
