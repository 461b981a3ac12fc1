"""What `--device` takes. It lies apart from `device.py`, which imports torch."""

DEVICES = ("auto", "cpu", "cuda")
