"""The device and the host: precision, and what memory they have."""
