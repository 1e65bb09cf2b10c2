"""Tasks in Harbor's layout, whose own script judges the final workspace."""
