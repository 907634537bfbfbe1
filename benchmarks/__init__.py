"""The asv suite. Its cases are those of `numbakern bench`. docs/benchmarking.md says how to run it.

asv starts a process for each figure of each case. So each module measures in its `setup_cache`, which runs once for a
commit, and those processes are forks that only look a figure up. Importing a module plans and compiles nothing.
"""
