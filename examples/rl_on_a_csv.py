"""RL alone, on a file of questions and answers. The trained model is left in runs/csv-0/export.

python examples/rl_on_a_csv.py examples/questions.csv [key=value ...]
"""

import sys

import ninefold

rows = ninefold.run(
    "experiment=rl",
    "name=csv",
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    f"data.general={sys.argv[1]!r}",
    *sys.argv[2:],
)
for row in rows:
    print(f"{row['model']}: {row['score']:.2f} on {row['n']} held-out questions")
