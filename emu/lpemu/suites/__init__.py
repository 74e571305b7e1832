"""Cases described by keywords, and matrices of them written and checked at scale.

Each kind of problem has a module here with its `KEYWORDS`, `build(options, recipe)` and, if "inputs" is one of
the keywords, `read_case_inputs(sources, options, recipe)`.
"""
