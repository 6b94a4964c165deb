"""Methods that use what a class means: its attributes, its name or its description."""
