"""The probe: a forward pass over known text, for the faults that no single tensor shows."""
