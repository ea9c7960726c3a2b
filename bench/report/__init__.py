"""Results for people: tables, verdicts and the HTML page."""
