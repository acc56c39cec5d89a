"""The engine: its front end, its core, the executors, and the processes that they run in."""
