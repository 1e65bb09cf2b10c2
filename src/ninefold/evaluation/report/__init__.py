"""report.html: one self-contained page with a run's scores, training curves and sample episodes."""
