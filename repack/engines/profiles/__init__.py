"""What each release of an engine did when it was run. `make record` writes the tables here."""
