"""The table of methods, the protocol, statistics, tuning and the report."""
