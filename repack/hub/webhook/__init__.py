"""Checks each push that the Hub announces, and reports in the repo's discussions."""
