"""The parts of OpenAI's formats that only the HTTP server uses."""
