"""This process runs the user's tools, environments and programs, for the conversation host.

Its arguments are the descriptors of its socket and of the file for its stack traces.
"""

import sys

from rankherd._hosts.channel import connect, frame

_OLDEST_PYTHON = (3, 10)

if __name__ == "__main__":
    descriptor, stacks = map(int, sys.argv[1:])
    link = connect(descriptor, stacks)
    if sys.version_info < _OLDEST_PYTHON:
        refusal = f"interpreter: {sys.executable} is older than Python 3.10"
        link.sendall(frame({"id": 0, "refused": refusal}))
    else:
        from rankherd._hosts.episode_calls import serve

        serve(link, stacks)
elif __name__ == "__mp_main__":
    # This is a child that multiprocessing has spawned, which goes on to import the user's code.
    from rankherd._hosts.pinned_imports import pin_imports

    pin_imports()
