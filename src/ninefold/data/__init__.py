"""Reading data files, and recognising the layouts of their rows.

    reading/         a file or a hub dataset -> rows, which are dicts with normalised column names
    questions/       a row -> a prompt, its choices and its accepted answers
    conversations/   a row -> OpenAI-style messages and tools, for SFT

Code that looks at one row raises ValueError for a row that it cannot use, and the reader adds the file and row number.
"""
