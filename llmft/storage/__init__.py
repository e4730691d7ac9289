"""Folders on a disk or in S3, with atomic commits and a lock against a second job."""
