"""Why two sides differ. Each cause is one unit: its explanation, its trial and its fix."""
