"""What a server would hold and how fast it could go, before it is started."""
