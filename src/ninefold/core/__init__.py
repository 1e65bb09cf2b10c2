"""What every other part uses: errors, seeds, settings, stored formats, users' code and Ray."""
