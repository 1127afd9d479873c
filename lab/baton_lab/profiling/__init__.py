"""Makes a timing profile from measurements of a real engine."""
