"""Adapters that run other engines, where they are installed, on our inputs."""
