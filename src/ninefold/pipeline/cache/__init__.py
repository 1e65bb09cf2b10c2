"""The stage cache, and the fingerprints that decide whether a stage must be redone."""
