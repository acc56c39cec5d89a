"""`redline quality`: measures how far one server's predictions are from another's."""
