"""The `lmshard` command."""

from lmshard.runner.process import use_no_thread_pools


def main() -> None:
    use_no_thread_pools()  # before numpy is imported, which would start a spinning thread for each core
    from lmshard import cli

    cli.main()


if __name__ == "__main__":
    main()
