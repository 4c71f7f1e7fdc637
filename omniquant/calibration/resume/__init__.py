"""State that lets an interrupted calibration resume."""
