"""Finding the settings with which a formula computes what one side of a region does."""
