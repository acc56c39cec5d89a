"""`redline explain` and `diff`: work out the settings in effect, and the reason for each.

The source is a running server, a log or a launch command. Each gives an `Explanation`.
"""
