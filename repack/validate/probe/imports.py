"""The probe's seconds of imports, which other work can overlap."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor


def import_probe(device: str) -> None:
    """A GPU starts meanwhile, unless the program had torch already, and may have chosen one."""
    is_fresh = "torch" not in sys.modules
    from repack.runtime.device import start_device

    with ThreadPoolExecutor(1) as aside:
        if is_fresh:
            aside.submit(start_device, device)
        importlib.import_module("repack.validate.probe.measure")
