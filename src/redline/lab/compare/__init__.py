"""`redline compare`: decides whether one server is faster than another, and how sure that is.

Each server is a *side*, named by a letter, and every side is compared with A. `live/` measures the
sides, `runs/` reads and groups their records, and the modules here give the verdicts.
"""
