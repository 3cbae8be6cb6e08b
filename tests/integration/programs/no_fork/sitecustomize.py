"""Makes forking fail in every Python that has this folder on its path."""

import sys


def refuse(event, arguments):
    if event == "os.fork":
        raise OSError("forking is switched off")


sys.addaudithook(refuse)
