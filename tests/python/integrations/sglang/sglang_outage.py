"""sglang_outage.py MODEL DAEMON_PID OPTIONS: generates before and after it ends the daemon."""

import ast
import os
import signal
import sys

from frontend import Sglang

if __name__ == "__main__":
    model, pid, options = sys.argv[1:]
    engine = Sglang(model, ast.literal_eval(options))
    print("before:", engine.generate([3, 4, 5], 4), flush=True)
    os.kill(int(pid), signal.SIGKILL)
    print("after:", engine.generate([3, 4, 5], 4), flush=True)
