"""The script that a stub's interpreter runs: `python boot.py PADDING [PACKAGES]`.

PADDING makes room for a stub's title. PACKAGES is a folder with the stub's own packages, for an
environment that lacks them. It comes last on the path, so the model's own versions win.
"""

import gc
import os
import sys

if __name__ == "__main__":
    sys.path[:] = [
        entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))
    ]
    sys.path += sys.argv[2:]

    from stubd_stub.before_numpy import PRELOADED, changes_applied
    from stubd_stub.reads import watch_reads
    from stubd_stub.threads import thread_budget

    watch_reads()
    with changes_applied():
        thread_budget.install()
        gc.disable()  # these imports make no garbage, and take a seventh less time without it
        from stubd_stub.main import main
        from stubd_stub.template import fork_stubs, preload

        gc.freeze()
        gc.enable()
        warnings = preload(PRELOADED)

    if launch := fork_stubs(warnings):
        main(launch)
