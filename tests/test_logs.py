"""Hiding a library's warnings."""

import logging
import threading

from seqpar.logs import suppress_warnings


def test_only_this_threads_warnings_are_hidden_and_only_inside(caplog):
    library, server = logging.getLogger("a_library.module"), logging.getLogger("a_server")
    with suppress_warnings():
        library.warning("hidden")
        library.error("an error")
        logging.getLogger("seqpar").warning("our own")
        other = threading.Thread(target=server.warning, args=["from another thread"])
        other.start()
        other.join()
    library.warning("afterwards")
    assert caplog.messages == ["an error", "our own", "from another thread", "afterwards"]
