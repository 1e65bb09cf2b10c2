"""The kinds of reference answer, each of which knows how to compare a reply's answer with itself."""
