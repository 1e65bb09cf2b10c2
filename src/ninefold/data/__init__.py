"""Reading data files, and recognising the layouts of their rows."""
