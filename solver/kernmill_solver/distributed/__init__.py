"""Progress, deadlines, and the division of one job among threads and processes."""
