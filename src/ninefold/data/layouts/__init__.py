"""The layouts of question rows: their choices, stories and answers, and the columns that are left over."""
