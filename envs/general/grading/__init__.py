"""The answer grader. Start at `grade`, in `grader.py`.

    reply      extraction.extract -> notation.normalize ---------------------------+
                                                                                   +-> Reference.accepts
    reference  notation.normalize -> references/ (parse_choice, parse_reference) --+

Past `normalize`, all text is normalised: it has one spelling for each way to typeset an answer. Numbers are parsed by
`quantities` and `units`. Only algebra goes through `symbolic` to math-verify, which runs in `math_verify_worker`.
"""
