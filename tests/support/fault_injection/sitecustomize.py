"""On PYTHONPATH, this makes a process die, hang or pause when it opens a file of a certain name."""

import os
import signal
import sys
import time
from pathlib import Path


def on_open(event, arguments):
    path = str(arguments[0]).replace(os.sep, "/") if event == "open" else ""
    if not path.endswith(os.environ["FAULT_FILE"]):
        return
    effect = os.environ["FAULT"]
    if effect == "kill once":
        effect = None if Path(f"{path}.killed").exists() else "SIGKILL"
    Path(f"{path}.killed").touch()
    if effect == "hang":
        time.sleep(600)
    elif effect and os.name == "nt":  # which has no signals, and ends a process outright
        os._exit(9)
    elif effect:
        os.kill(os.getpid(), signal.Signals[effect])


sys.addaudithook(on_open)
