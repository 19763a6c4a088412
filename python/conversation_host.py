"""This process runs a job's episodes, or answers OpenAI's API for `rankherd serve`."""

import asyncio
import os
import sys

from rankherd._hosts.channel import allow_many_files, connect

if __name__ == "__main__":
    link = connect()
    allow_many_files()
    # transformers may be needed for its parser of responses, and would import PyTorch if it could.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from rankherd._conversations.host import serve

    asyncio.new_event_loop().run_until_complete(serve(link))
    os._exit(0)
