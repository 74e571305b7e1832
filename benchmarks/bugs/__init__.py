"""Forty bugs in kernels that share no code with lpemu, as a test of `lp.explain`.

The bugs are model-written and their causes model-labelled, from public reports and common mistakes, without running
`explain` or reading its code. A seeded shuffle within each family then dealt them to `development` and `held_out`.
Tune on the first only: the second measures nothing once it has shaped the code.
"""
