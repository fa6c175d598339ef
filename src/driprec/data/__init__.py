"""Id mappings, the interaction matrix, domain activity and splits."""
