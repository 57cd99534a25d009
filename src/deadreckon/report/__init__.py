"""Reading many runs, comparing them honestly, and showing the result. It needs no torch."""
