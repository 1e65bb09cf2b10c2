"""RL alone, on a file of questions and answers. The trained model is left in runs/csv-0/export.

python examples/rl_on_a_csv.py examples/questions.csv [key=value ...]
"""

import sys

import ninefold

rows = ninefold.run(
    "experiment=small",
    "name=csv",
    f"data.general={sys.argv[1]!r}",
    "grid.domains=[general]",
    "grid.efforts=[max]",
    "stages=[experts]",
    # With no cold start the model works in its reply, so the budget counts that, and nothing else limits it.
    "domains.general.counts=all",
    "domains.general.max_reply_tokens=null",
    "quant=none",
    *sys.argv[2:],
)
for row in rows:
    print(f"{row['model']}: {row['score']:.2f} on {row['n']} held-out questions")
