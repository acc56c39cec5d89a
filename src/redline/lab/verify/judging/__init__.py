"""Decides whether an answer under load is corrupt, given the idle server's answer."""
