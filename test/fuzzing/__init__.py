"""Random programs, uses and damaged files. `make fuzz` is the long run, and the tests take a share.

Most checks take a seed and a list of further seeds, one for each step. Hypothesis draws them, and
shrinks a failure by leaving steps out. The others take a seed alone.
"""
