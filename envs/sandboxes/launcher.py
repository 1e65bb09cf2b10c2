"""Runs inside a jail: it opens the gateway's port, writes an outside agent's files, and then becomes the agent.

The jail's network is only its own loopback. A socket stays in the network that it was made in, whoever holds it, so
this makes the listening socket and hands it out to the gateway. That port is then the jail's only way out.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path


def main(settings_fd: int, channel_fd: int) -> None:
    with open(settings_fd) as file:
        settings = json.load(file)
    with socket.socket(fileno=channel_fd) as channel, socket.create_server(("127.0.0.1", settings["port"])) as listener:
        socket.send_fds(channel, [b"."], [listener.fileno()])
    for name, text in settings["files"].items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    # Python ignores some of these, and so does a shell's background job. The agent would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(settings["argv"][0], settings["argv"], os.environ | settings["env"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
