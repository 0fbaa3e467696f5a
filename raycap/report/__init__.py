"""Makes report.html: `gather` reads a run's stored results, and `render` turns them into the page."""
