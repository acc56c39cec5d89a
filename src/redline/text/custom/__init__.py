"""The grammars of custom tools, whose one argument is text in a language of the client's."""
