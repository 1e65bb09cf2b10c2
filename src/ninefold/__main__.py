"""`python -m ninefold`, which is the same as `ninefold`."""

from ninefold.cli import main

main()
