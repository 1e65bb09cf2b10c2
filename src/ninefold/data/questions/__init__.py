"""Question rows: their prompt, passages, choices and accepted answers, and the columns that are left unused."""
