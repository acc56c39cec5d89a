"""OpenAI's chat format, which the routes and `Engine.chat` share. Other formats build on it."""
