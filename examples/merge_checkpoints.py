"""Two checkpoints of one model become a student, by on-policy distillation. It is left in runs/merge-0/export.

python examples/merge_checkpoints.py START GENERAL_TEACHER CODING_TEACHER [key=value ...]
"""

import sys

import ninefold

start, general, coding, *overrides = sys.argv[1:]
rows = ninefold.run(
    "experiment=small",
    "name=merge",
    f"model={start!r}",
    "grid.domains=[general,coding]",
    "grid.efforts=[max]",
    f"domains.general.experts.max.model={general!r}",
    f"domains.coding.experts.max.model={coding!r}",
    "stages=[warmup,mopd]",
    # `small` warms up on passed tasks alone, and these teachers may pass none.
    "trajectories.keep=all",
    *overrides,
)
for row in rows:
    if "kl" in row:
        print(f"{row['model']} in {row['domain']}: score {row['score']:.2f}, KL to its teacher {row['kl']:.3f}")
