"""Building question tasks from the rows of a data file."""
