"""What every kind of problem shares: its record, named outputs, recipes and faults."""
