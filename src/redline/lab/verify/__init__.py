"""`redline verify`: checks that a server answers under load as it does when idle.

A *probe* is a prompt with a known right answer, and its *reference* is the idle server's answer. A
*filler* is a long request that keeps the decode batch at a chosen size. `run.py` drives the
`stages/`, which ask the probes, and `judging/` decides which answers are corrupt.
"""
