"""`deadreckon verify`: proving that a script resumes exactly."""
