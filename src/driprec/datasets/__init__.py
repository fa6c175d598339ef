"""The paper's Amazon data sets, and synthetic logs."""
