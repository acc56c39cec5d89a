"""`redline plan`: works out what a server would hold and how fast it could go."""
