"""Runs the core's steps on one worker in its own process, or on one process for each rank."""
