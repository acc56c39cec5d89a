"""Disaggregated serving: prefill and decode run on different servers."""
