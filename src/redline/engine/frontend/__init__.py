"""The front end: validates requests, sends them to the core, and turns tokens into text."""
