"""An environment for the stand-in library, whose rubric does as the reply says."""

import asyncio
import os
import signal
import sys
import time

import verifiers as vf


async def score(reply):
    match reply:
        case "raise":
            raise KeyError("gone")
        case "exit":
            sys.exit(3)
        case "die":
            os._exit(7)
        case "die soon":
            await asyncio.sleep(1)
            os._exit(7)
        case "block":
            time.sleep(600)
        case "block for good":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            time.sleep(600)
        case "wait":
            await asyncio.sleep(600)
        case "outage":
            raise ConnectionResetError("the judge hung up")
        case "look up":
            # Only the event that a look-up raises, so nothing is sent even if the guard fails.
            sys.audit("socket.getaddrinfo", "judge.invalid", 443, 0, 0, 0)
            return 1.0
        case "connect":
            sys.audit("socket.connect", None, ("192.0.2.1", 443))
            return 1.0
        case "hub":
            sys.audit("socket.getaddrinfo", "huggingface.co", 443, 0, 0, 0)
            return 1.0
        case "pid":
            return os.getpid()
        case "start":
            return os.posix_spawnp("sleep", ["sleep", "100"], os.environ)
    return float(reply)


def rows(numbers):
    return [{"prompt": [{"role": "user", "content": f"Say {number}."}], "answer": str(number)} for number in numbers]


def load_environment(train=(0, 30), held_out=(0, 0)):
    return vf.Environment(rows(range(*train)), rows(range(*held_out)), score)
