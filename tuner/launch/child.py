"""The process in which a Python call's job runs. It does what the `tune` command does for the same job."""

import logging
import signal
import sys

from tuner.launch import events
from tuner.launch.console import announce, prepare_to_exit, set_up_logging
from tuner.launch.exit_status import done, exit_status_of, interrupted
from tuner.launch.job import start_job
from tuner.launch.job_folder import JobFolder
from tuner.launch.start_up import hold_garbage_collection, use_expandable_segments
from tuner.launch.worker import die_with


def main(caller_pid: int) -> int:
    die_with(caller_pid, signal.SIGTERM)  # a notebook's kernel may be restarted, and the run then saves and stops
    use_expandable_segments()
    hold_garbage_collection()
    set_up_logging()
    logging.getLogger("tuner").propagate = False
    folder = events.caller_folder()
    assert folder is not None
    try:
        start_job(JobFolder(folder).take_request())
        ending = done()
    except KeyboardInterrupt:
        ending = interrupted(signal.SIGINT)
    except BaseException as error:
        ending = exit_status_of(error)
    prepare_to_exit()
    announce(ending)
    return ending.status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
