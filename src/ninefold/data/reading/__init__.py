"""Rows from files, folders and the hub, however they were saved."""
