"""FAULTS is a JSON list of [step, where, rank, how], with one entry for each run of the trainers."""

import json
import os
import signal
import time

import psutil

import shardkeep

RESTARTS = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
FAULTS = json.loads(os.environ.get("FAULTS", "[]"))


def own_sidecar():
    socket = os.environ["SHARDKEEP_SOCKET"]
    siblings = psutil.Process().parent().parent().children()
    return next(process for process in siblings if {"sidecar", socket} <= set(process.cmdline()))


def fault(step, where):
    if len(FAULTS) <= RESTARTS or FAULTS[RESTARTS][:3] != [step, where, shardkeep.rank()]:
        return
    match FAULTS[RESTARTS][3]:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ValueError("a bad batch")
        case "kill the sidecar":
            own_sidecar().kill()
        case "kill the pod":
            for process in [own_sidecar(), psutil.Process().parent()]:
                process.kill()
        case "evict":
            psutil.Process().parent().terminate()
        case "stop the job":
            psutil.Process().parent().parent().terminate()
    time.sleep(3600)
