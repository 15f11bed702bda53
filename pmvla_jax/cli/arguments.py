"""Options that several commands share."""

import argparse


def natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def positive(text: str) -> int:
    return natural(text, least=1)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="RECIPE",
        help="a file or a shipped recipe; change keys with --config.KEY=VALUE",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a run folder, a checkpoint, or a hub id")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")


def add_datasets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a dataset, a folder of them, or a hub id")
    parser.add_argument("--robot", help="for LeRobot data: a built-in robot or a robot file")
    parser.add_argument("--depth", help="the authors' paired depth data, if it is not beside the RGB")
