"""This process is the driver or a worker of a job whose `driver` is a Python function.

Its argument is the folder of rankherd's extension modules.
"""

import faulthandler
import os
import sys
import threading

import rankherd

_OLDEST_PYTHON = (3, 12)


def main() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit(f"interpreter: a driver needs Python 3.12 or later, and {sys.executable} is older")
    from rankherd._runtime import driver, native, worker

    # The module is loaded before any of the user's, so that its libraries bind only to each other.
    rankherd.__path__.append(sys.argv.pop())
    core = native.core()
    # conda's grpcio may share Abseil with us, whose log can be initialized only once.
    os.environ["GRPC_PYTHON_DISABLE_ABSL_INIT_LOG"] = "1"
    signal, file = core.enable_stacks(os.path.dirname(rankherd.__path__[0]) + "/")
    faulthandler.register(signal, file, all_threads=False, chain=True)

    def watch_new_thread(*_: object) -> None:
        sys.setprofile(None)
        core.watch_thread()

    threading.setprofile(watch_new_thread)
    # Python's own exit would wait for the user's threads, and free what gRPC's threads still use.
    os._exit(core.run(driver.Host(), worker.Host()))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    # This is a child that multiprocessing has spawned, which goes on to import the user's code.
    from rankherd._hosts.pinned_imports import pin_imports

    pin_imports()
