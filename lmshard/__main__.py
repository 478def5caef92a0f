"""The `lmshard` command."""

from lmshard.interpreter import drop_working_folder


def main(*arguments: str) -> None:
    drop_working_folder()  # which `python -m lmshard` puts on the path
    from lmshard.runner.process import configure_libraries

    configure_libraries()  # before numpy is imported, which would start a spinning thread for each core
    from lmshard import cli

    cli.main(arguments or None)


if __name__ == "__main__":
    main()
