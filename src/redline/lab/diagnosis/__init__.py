"""`redline logs`: turns a parsed log into a summary, and into findings with remedies."""
