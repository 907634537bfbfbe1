"""Running a subcommand in this process, with its errors left as exceptions."""

import argparse


def run(module, *words):
    parser = argparse.ArgumentParser()
    module.configure(parser)
    return module.run(parser.parse_args(list(map(str, words))))
