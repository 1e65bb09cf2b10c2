"""Building a web page to a specification."""
