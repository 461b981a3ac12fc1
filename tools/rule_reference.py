"""Prints docs/rules.md."""

from repack.report.rules import reference_page
from repack.validate.catalog import all_rules

if __name__ == "__main__":
    print(reference_page(all_rules()), end="")
