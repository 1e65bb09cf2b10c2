"""Offline mail, wiki, chat and courses, over one world."""
