"""Files and datasets to records, with every value as it was written."""
