"""Running a recipe: converting its Brain, resuming it, and keeping bad audio out of it."""
