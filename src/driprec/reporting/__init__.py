"""The page template, style sheet and plot helpers that all HTML reports share."""
