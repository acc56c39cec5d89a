"""`redline report`: renders runs, logs and verifications as HTML, CSV or Markdown."""
