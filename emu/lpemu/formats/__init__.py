"""Number formats: records, rounding, packing and block scaling."""
