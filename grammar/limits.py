"""Bounds on a spec, all well above real use. Past one, the spec is refused at once."""

FILE_BYTES = 2_000_000
TOKENS = 200_000
BRACKETS = 100
"""Brackets open at one time."""
DEPTH = 200
"""Levels of an expression, counted through the ops that it calls. A run such as `a + b + c` is one level."""
IMPORT_DEPTH = 50
RANK = 32
LIST_LENGTH = 65_536
TOP = 1_024
"""What `topk` picks from a row."""
STEPS = 200_000
"""Expressions in a file's ops, inlined and unrolled. A call or a long list counts as several."""
SIZE_TERMS = 1_000
"""Terms of a size, multiplied out."""
SIZE_DEGREE = 64
INTEGER = 2**63
ERRORS = 50
"""Mistakes reported in one run."""
