"""Importing this turns vLLM's usage reports off, and keeps Python's sockets to loopback.

It is also the bundle's sitecustomize.py, so that the processes that vLLM starts have it too.
"""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "localhost")


def loopback_only(event: str, arguments: tuple) -> None:
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in LOOPBACK:
        raise OSError(f"only loopback is allowed, not {host}")


os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
sys.addaudithook(loopback_only)
