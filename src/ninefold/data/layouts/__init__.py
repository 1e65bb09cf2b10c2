"""Recognising the rows that hold a program's tests."""
