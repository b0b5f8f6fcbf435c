"""Run a gump command that ends when the review server does, even if the server is killed.

python -m gumpnet.review.job_process SERVER_PID ARGUMENTS...
"""

import runpy
import sys
import threading
import time
from contextlib import suppress

import psutil

_POLL_INTERVAL_S = 0.2


def stop_with_server(server_pid: int) -> None:
    """Wait until the process `server_pid` has ended, then kill this process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_pid)
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_INTERVAL_S)
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    threading.Thread(target=stop_with_server, args=(int(sys.argv.pop(1)),), daemon=True).start()
    runpy.run_module("gumpnet", run_name="__main__")
