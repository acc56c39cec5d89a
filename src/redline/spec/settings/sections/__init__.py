"""The declarations of the settings, by subject. `table.py` joins them into `Settings`."""
