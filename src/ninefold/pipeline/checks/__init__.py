"""What is checked, measured and worked out before a run trains anything."""
