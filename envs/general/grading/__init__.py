"""The parts of the answer grader, which `ninefold.envs.general.answers` puts together.

    reply      extraction -> notation (tidy text) ---------------------------+
                                                                             +-> Reference.accepts
    reference  choices, or kinds -> numeric, literals, expressions, lists ---+

Numbers are read by `quantities` and `units`. Only algebra goes through `symbolic` to math-verify, in `algebra`.
"""
