"""Runs `nereid` as a user does."""

import subprocess

from support.server import NEREID, clean_environment


def nereid(*arguments, stdin=b"", seconds=120, **variables):
    done = subprocess.run(
        [NEREID, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        timeout=seconds,
        env=clean_environment(**variables),
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()
